"""A chat template is a program, and may be a bad one."""

import pytest

from foretell import ForetellError
from foretell.text import limits
from foretell.text.tokenizer import Tokenizer

import tiny
from chats import TIDES, USER, prompter

EACH = "{% for i in range(100000) %}"
TEXT = "{% set ns = namespace(text='ab') %}"
HOSTILE = {
    "loops": (EACH + EACH + "{% endfor %}{% endfor %}", "ran for"),
    "recursion": (
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "ran for",
    ),
    "output": ("{% set a = 'a' * 9999 %}" + EACH + "{{ a }}{% endfor %}", "longer than"),
    "doubling": (TEXT + EACH + "{% set ns.text = ns.text ~ ns.text %}{% endfor %}", "longer than"),
    "captured": (
        TEXT + EACH + "{% set ns.text %}{{ ns.text }}{{ ns.text }}{% endset %}{% endfor %}",
        "longer than",
    ),
    "passed on": ("{% macro f(a) %}{{ f(a + a) }}{% endmacro %}{{ f([1]) }}", "longer than"),
    "repetition": ("{{ 'a' * 10000000000000 }}", "longer than"),
    "power": ("{{ 9 ** (9 ** 9) }}", "computed a number"),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "_LEAST_SECONDS", 0.2)
    monkeypatch.setattr(limits, "MOST_CHARACTERS", 100_000)


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_template_that_passes_a_limit_is_ended(kind):
    template, problem = HOSTILE[kind]
    with pytest.raises(ForetellError, match=f"the chat template of tiny .*{problem}"):
        Tokenizer("tiny", tiny.tokenizer(template=template)).render_chat([USER], {})


def test_the_first_probe_that_passes_a_limit_is_the_last(monkeypatch):
    prompt, render, count = prompter(HOSTILE["loops"][0]), Tokenizer.render_chat, []
    monkeypatch.setattr(Tokenizer, "render_chat", lambda *given: count.append(1) or render(*given))
    with pytest.raises(ForetellError, match="ran for more than"):
        prompt(USER, tools=[TIDES])
    assert len(count) == 1


@pytest.mark.parametrize("variables", [{}, {"continue_final_message": True}, {"tools": [TIDES]}])
def test_the_checks_change_no_text(variables):
    template = (
        "\n  {# a comment #}\n{% macro f(a, b=2) %}{{ a * b }}{{ caller() }}{% endmacro %}\n"
        "{% set upper | upper %} a{{ 2 ** 3 * 1.5 }} {% endset %}{{ upper }}{{ bos_token }}\n"
        "{% for m in messages if m.role %}{% call f('-', b=3) %}{{ loop.length }}{% endcall %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}\n"
    )
    inner = tiny.tokenizer(template={"default": template, "tool_use": "T" + template})
    theirs = inner.apply_chat_template([USER], tokenize=False, **variables)
    assert Tokenizer("tiny", inner).render_chat([USER], variables) == theirs
