"""What a template cannot read is given to it in a form that it can, or the request is refused."""

import json
import sys

import pytest

from foretell import ForetellError
from foretell.chat.pairing import NO_RESULT

import actors
from chats import FAMILIES, GEMMA, LLAMA, MISTRAL, QWEN, TIDES, USER, calls, prompter, result, said

BOTH = calls(a="Brest", b="Cork")
LOOP = [USER, calls(a="Brest") | {"reasoning_content": "First Brest."}, result("a", "06:10")]


@pytest.fixture(params=FAMILIES, scope="module")
def prompt(request):
    return prompter(FAMILIES[request.param])


def in_order(text, *parts):
    return sorted(parts, key=text.index) == list(parts)


def test_results_stand_in_the_order_of_their_calls(prompt):
    first, second = result("a", "06:10"), result("b", "07:20")
    expected = prompt(USER, BOTH, first, second)
    assert in_order(expected, "06:10", "07:20")
    assert prompt(USER, BOTH, second, first) == expected
    assert prompt(USER, BOTH, said("tool", "07:20"), first) == expected
    assert prompt(USER, BOTH, said("tool", "06:10"), said("tool", "07:20")) == expected
    assert in_order(prompt(USER, BOTH, second), NO_RESULT, "07:20")


def test_results_without_ids_find_their_calls_by_name(prompt):
    turn = said("assistant", "", tool_calls=[{"name": "tides"}, {"name": "winds"}])
    text = prompt(USER, turn, said("tool", "gale", name="winds"), said("tool", "ebb", name="tides"))
    assert in_order(text, "ebb", "gale")


def test_a_result_that_comes_late_names_its_call(prompt):
    text = prompt(USER, calls(a="Brest"), USER, calls(b="Cork"), result("a", "6"), result("b", "7"))
    assert "result of tides" in text
    assert "Brest" in text.partition("result of tides")[2]


def test_a_result_that_answers_none_of_several_calls_is_refused(prompt):
    with pytest.raises(ForetellError, match="no call has the id 'z'"):
        prompt(USER, BOTH, result("z", "06:10"), result("y", "07:20"))
    assert "06:10" in prompt(USER, calls(a="Brest"), result("z", "06:10"))
    assert "06:10" in prompt(USER, result("z", "06:10"))


def test_blocks_stay_apart(prompt):
    blocks = [{"type": "text", "text": text} for text in ("12", "7")]
    assert "12\n\n7" in prompt(said("user", blocks))


def test_speakers_are_named_when_there_are_several(prompt):
    ann, bob = said("user", "High.", name="Ann"), said("user", "Low.", name="Bob")
    assert prompt(ann) == prompt(said("user", "High."))
    assert in_order(prompt(ann, bob), "Ann: High.", "Bob: Low.")


def test_no_text_is_lost_wherever_it_stands(prompt):
    turns = [said("system", "S1"), said("developer", "S2"), said("assistant", "A1")]
    turns += [said("user", "U1"), said("user", "U2"), said("system", "S3"), calls("A2", a="P1")]
    turns += [result("a", "R1"), said("user", "U3"), said("system", "S4")]
    text = prompt(*turns, tools=[TIDES])
    assert in_order(text, "A1", "U1", "U2", "S3", "A2", "R1", "U3", "S4")
    assert in_order(text, "S1", "S2")


def test_what_a_template_rightly_does_to_a_text_changes_no_form(prompt):
    text = "  if a < \"b\" & c:\n\treturn 'é日本🦜' C:\\new\\u0041 \x1b[0m\\\n"
    turns = [said("user", text), said("assistant", f"<think>Hm.</think>{text}"), said("user", text)]
    assert "<tool_response>" not in prompt(*turns, calls(a=text), result("a", text), tools=[TIDES])


def test_a_switch_that_the_template_obeys_is_not_missed():
    prompt = prompter(
        "{% for m in messages %}{{ m.content.replace('/no_think', '') }};{% endfor %}"
    )
    assert prompt(said("system", "Be /no_think brief"), USER) == "Be  brief;Tides?;"


@pytest.mark.parametrize(
    "reminder",
    [said("system", "It is May."), said("user", "<system-reminder>It is May.</system-reminder>")],
)
def test_a_reminder_does_not_end_the_loop(reminder):
    text = prompter(QWEN)(*LOOP, reminder)
    assert in_order(text, "First Brest.", "06:10", "It is May.")


def test_a_reminder_stays_a_system_message_only_where_an_answer_can_follow():
    reminder = said("system", "It is May.")
    assert "<|open|>system\nIt is May.<|shut|>" in prompter(actors.template())(*LOOP, reminder)
    tags = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[/{{ m.role }}]{% endfor %}"
    assert prompter(tags)(USER, reminder).endswith("</system-reminder>[/user]")


def test_a_growing_loop_keeps_its_prefix(prompt):
    turns, before = [said("system", "Be brief."), *LOOP], ""
    for n in range(4):
        text = prompt(*turns, tools=[TIDES])
        assert text.startswith(before)
        before = text.removesuffix("<|open|>assistant:")
        turns += [calls(**{f"a{n}": "Cork", f"b{n}": "Cobh"}), result(f"b{n}", "7")]
        turns += [result(f"a{n}", "8"), said("system", f"Step {n}.")]


def test_a_user_after_a_result_leaves_calls_in_their_own_form():
    text = prompter(MISTRAL)(*LOOP, said("user", "And Cork."))
    assert text.endswith("[RESULT]06:10\n\n<user>\nAnd Cork.\n</user>[/RESULT]")


def test_text_beside_a_call_is_written_as_the_model_wrote_it():
    text = prompter(LLAMA)(USER, calls("I will look.", a="Brest"), result("a", "06:10"))
    assert 'I will look.\n{"name": "tides", "parameters": {"port": "Brest"}}<|shut|>' in text


def test_a_template_that_reads_only_parts():
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"
    )
    assert prompter(template)(said("system", "Be brief."), USER) == "Be brief.;Tides?;"


def test_a_loss_that_no_probe_sees_is_mended():
    only_last = actors.template().replace(
        "{{ m.content }}", "{{ m.content if m.role != 'tool' or loop.last }}"
    )
    text = prompter(only_last)(*LOOP, calls(b="Cork"), result("b", "07:20"), tools=[TIDES])
    assert in_order(text, "Brest", "06:10", "Cork", "07:20")
    no_lists = actors.template().replace("f.arguments | tojson", "(f.arguments | tojson)[:40]")
    assert "Valparaiso" in prompter(no_lists)(USER, calls(a=["Brest"] * 9 + ["Valparaiso"]))


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        ("chatml", "One two"),
        ("{{ messages[-1].content }}", "One two"),
        ("{% for m in messages %}{{ m.content[:5] }};{% endfor %}", "One two"),
        ("{% for m in messages | reverse %}{{ m.content }};{% endfor %}", "Three"),
    ],
)
def test_a_loss_that_cannot_be_mended_is_refused_by_name(template, lost):
    with pytest.raises(ForetellError, match=f"template of tiny leaves out '{lost}'"):
        prompter(template)(
            said("user", "One two"), said("assistant", "Three"), said("user", "Four")
        )


def test_a_text_that_is_only_found_by_chance_is_refused():
    with pytest.raises(ForetellError, match="writes no user's text"):
        prompter("chatml")(said("user", "hat"))


def told(template, argument, **more):
    schema = {"type": "object", "properties": {"how": argument}, **more}
    return prompter(template)(USER, tools=[{"name": "tides", "parameters": schema}])


PLACE = {"type": "object", "properties": {"harbour": {"type": "string"}}}
REFERENCE = {"$ref": "#/$defs/Place"}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (REFERENCE, "how:OBJECT (harbour:STRING"),
        ({"anyOf": [REFERENCE, {"type": "null"}]}, "how:OBJECT (harbour:STRING"),
        ({"allOf": [REFERENCE], "description": "Where"}, "how:OBJECT Where(harbour:STRING"),
        ({"type": "array", "items": REFERENCE}, "how:ARRAY [OBJECT (harbour:STRING"),
        ({"oneOf": [REFERENCE, {"type": "integer", "maximum": 9}]}, "how:OBJECT OR INTEGER"),
    ],
)
def test_a_schema_is_made_plain_for_a_template_that_follows_no_references(argument, expected):
    more = {"$defs": {"Place": PLACE}}
    text = told(GEMMA, argument, **more)
    assert expected in text
    assert "harbour" in text
    assert "full definitions" not in text
    assert json.dumps(argument) in told(QWEN, argument, **more)


def test_what_is_still_left_out_of_a_tool_goes_into_the_system_message():
    argument = {"type": "object", "properties": {"description": {"type": "boolean"}}}
    assert json.dumps(argument) in told(GEMMA, argument)


def test_references_that_recur_or_multiply_stay_small():
    def pair(name):
        return {"type": "object", "properties": {key: {"$ref": f"#/$defs/{name}"} for key in "ab"}}

    doubling = {f"d{n}": pair(f"d{n + 1}") for n in range(40)} | {"d40": PLACE}
    nested = PLACE
    for _ in range(40):
        nested = {"anyOf": [nested, {"type": "integer"}]}
    for definitions in (doubling, {"d0": pair("d0")}, {"d0": nested}):
        assert len(told(GEMMA, {"$ref": "#/$defs/d0"}, **{"$defs": definitions})) < 30_000


@pytest.mark.parametrize(
    ("levels", "given"),
    [
        (("low", "medium", "xhigh"), {"high": "xhigh", "max": "xhigh", "none": "low"}),
        (("none", "low", "high"), {"medium": "high", "minimal": "low", "none": "none"}),
        (None, {"xhigh": "high", "medium": "medium", "minimal": "low", "own": "own"}),
    ],
)
def test_an_effort_becomes_the_templates_nearest(levels, given):
    check = f"{{% if reasoning_effort not in {levels} %}}{{{{ raise_exception('') }}}}{{% endif %}}"
    prompt = prompter(
        (check if levels else "") + "{{ reasoning_effort }} {{ messages[0].content }}"
    )
    assert {each: prompt(USER, reasoning_effort=each).split()[0] for each in given} == given


def test_thinking_is_turned_on_in_a_template_that_knows_only_efforts():
    prompt = prompter(
        "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}"
        "</think>{% endif %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<think>"
        "{% if reasoning_effort not in ['low', 'medium', 'high'] %}</think>{% endif %}{% endif %}"
    )
    assert prompt(USER, think=True).endswith("<think>")
    assert prompt(USER, think=False).endswith("</think>")
    assert prompt(USER).endswith("</think>")


def test_arguments_that_nest_too_deeply_are_refused(prompt):
    deep = []
    for _ in range(2000):
        deep = [deep]
    with pytest.raises(ForetellError, match="cannot be written as a prompt"):
        prompt(USER, calls(a=deep))


SHAPES = {
    "loop": lambda n: [t for i in range(n) for t in (calls(**{f"c{i}": i}), result(f"c{i}", "6"))],
    "parallel": lambda n: [
        calls(**{f"c{i}": i for i in range(n)}),
        *(result(f"c{i}", "6") for i in reversed(range(n))),
    ],
    "users": lambda n: [USER] * n,
    "reminders": lambda n: [said("system", "Hurry.")] * n,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_messages_take_ten_times_the_steps(prompt, shape):
    def steps(count):
        events, turns = [], [USER, *SHAPES[shape](count)]
        sys.setprofile(lambda *event: events.append(None))
        try:
            prompt(*turns)
        finally:
            sys.setprofile(None)
        return len(events)

    steps(2)  # the probes run once
    assert steps(300) < 11 * steps(30)
