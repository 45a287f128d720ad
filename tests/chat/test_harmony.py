"""gpt-oss's channels. With LLAMA_CPP set, its published template is used as well."""

import json
import os
from pathlib import Path

import anthropic
import pytest

from foretell.chat.harmony import HARMONY, THINK, HarmonyParser
from foretell.chat.parser import Expectation
from foretell.chat.tools import Offer
from foretell.core.errors import AnswerError
from foretell.core.results import as_message

import actors
from chats import ARGUMENTS, TIDES, USER, Tide, calls, calls_of, result, said

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
TAGS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>")
ENDS = ("<|call|>", "<|return|>")
# Model-written, with the published one's habits.
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
    "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
    "{% if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
GIVEN = f"<|message|>{json.dumps(ARGUMENTS)}"
CALL = f"<|channel|>commentary to=functions.tides <|constrain|>json{GIVEN}"
OTHER_CALL = f" to=functions.tides<|channel|>commentary json{GIVEN}"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
CALLED = [("tides", ARGUMENTS)]


def summary(message):
    return message.get("reasoning_content"), message["content"], calls_of(message)


@pytest.fixture(params=["model-written", "published"])
def words(request):
    if request.param == "model-written":
        return actors.words(TEMPLATE, (*TAGS, *ENDS), added=())
    if not SOURCE.name:
        pytest.skip("LLAMA_CPP is not set")
    template = (SOURCE / "models/templates/openai-gpt-oss-120b.jinja").read_text("utf-8")
    return actors.words(template, (*TAGS, *ENDS), added=())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}At six. ", ("Hm.", "At six. ", [])),
        (f"{FINAL}a < b <|e", (None, "a < b <|e", [])),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm.", "{}", [])),
        (f"{THOUGHT}{CALL}", ("Hm.", "", CALLED)),
        (f"{THOUGHT}{OTHER_CALL}", ("Hm.", "", CALLED)),
        (OTHER_CALL, (None, "", CALLED)),
        (f"<|channel|>analysis to=functions.tides{GIVEN}", (None, "", CALLED)),
        (f"{THOUGHT}{PREAMBLE}{CALL}{NEXT}{OTHER_CALL}", ("Hm.", "Looking.", CALLED * 2)),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Six.", ("Hm.\n\nHm.", "Looking.\n\nSix.", [])),
        (f"{PREAMBLE}{THOUGHT}", ("Hm.", "Looking.", [])),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Six.", ("Hm.", "Six.", [])),
        (f"{FINAL}Six.{NEXT}{FINAL}Seven.", (None, "Six.", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
        ("to be or not", (None, "to be or not", [])),
    ],
)
def test_a_reply_is_read_alike_however_it_is_cut(text, expected):
    offer = Offer.read([TIDES], None, None)
    for pieces in ([text], text):
        parser = HarmonyParser(Expectation(THINK, formats=[HARMONY], offer=offer))
        parts = [part for piece in pieces for part in parser.push(piece, last=False)]
        assert summary(as_message([*parts, *parser.push("", last=True)])) == expected
        assert not parser.fault


@pytest.mark.parametrize(
    ("says", "tools", "cause"),
    [
        (CALL[:-3], [TIDES], "breaks off"),
        (CALL[:40], [TIDES], "breaks off"),
        ("<|channel|>analysis to=python<|message|>print(1)", [TIDES], "malformed"),
        (CALL, None, "offered no tool"),
    ],
)
def test_a_call_that_is_not_whole_is_an_error(target, words, says, tools, cause):
    with pytest.raises(AnswerError, match=cause):
        actors.actor(target, f"{THOUGHT}{says}<|call|>", words).generate([USER], tools=tools)


def test_a_stop_string_acts_on_the_answer_alone(target, words):
    llm = actors.actor(target, f"{THOUGHT}{FINAL}Six. Seven.<|return|>", words)
    assert summary(llm.generate([USER], stop=[".", "channel"]).message) == ("Hm.", "Six", [])


@pytest.mark.parametrize("call", [CALL, OTHER_CALL])
def test_tool_choice_binds_the_header(target, words, call):
    def reply(says, **options):
        llm = actors.actor(target, THOUGHT + says, words)
        return summary(llm.generate([USER], tools=[TIDES], max_tokens=300, **options).message)

    assert reply(f"{call}<|call|>", tool_choice="required") == ("Hm.", "", CALLED)
    assert reply(f"{call}<|call|>", response_format=Tide) == ("Hm.", "", CALLED)
    assert reply(f"{PREAMBLE}{call}<|call|>", think=99) == ("Hm.", "Looking.", CALLED)
    assert not reply(f"{call}<|call|>", tool_choice="none")[2]
    assert [name for name, _ in reply(f"{FINAL}No.", tool_choice="required")[2]] == ["tides"]


def test_a_format_binds_only_the_answer(target, words):
    llm = actors.actor(target, f"{THOUGHT}{FINAL}It is high.<|return|>", words)
    result = llm.generate([USER], response_format=Tide)
    assert (result.message["reasoning_content"], type(result.parsed)) == ("Hm.", Tide)


@pytest.mark.parametrize(("think", "reasoning"), [(False, None), (3, "Let"), (True, "Let me see.")])
def test_reasoning_can_be_limited(target, words, think, reasoning):
    llm = actors.actor(target, f"{THINK.opener}Let me see.{NEXT}{FINAL}Six.<|return|>", words)
    message = llm.generate([USER], think=think, max_tokens=80).message
    assert message.get("reasoning_content") == reasoning
    assert message["content"]


def test_an_answer_can_be_continued(target, words):
    llm = actors.actor(target, " six.<|return|>", words)
    message = llm.generate([USER, said("assistant", "At")], continue_final_message=True).message
    assert actors.last_prompt(llm).endswith(f"{FINAL}At")
    assert summary(message) == (None, " six.", [])


def test_a_loop_keeps_its_reasoning_and_the_text_beside_its_calls(target, words):
    llm = actors.actor(target, f"{FINAL}Six.<|return|>", words)
    turn = calls("Looking.", a="Brest", b="Cork") | {"reasoning_content": "Hm."}
    loop = [USER, turn, result("a", "06:10"), result("b", "07:20")]
    llm.generate(loop, tools=[TIDES])
    prompt = actors.last_prompt(llm)
    assert f"{THINK.opener}Hm.\n\nLooking.{NEXT} to=functions.tides" in prompt
    assert prompt.index("Brest") < prompt.index("06:10") < prompt.index("Cork")
    llm.generate([*loop, said("assistant", "Six."), USER], tools=[TIDES])
    assert f"{FINAL}Looking.{NEXT} to=functions.tides" in actors.last_prompt(llm)


def loop_through_chat(server):
    turns, create = [USER], server.client.chat.completions.create
    first = create(model="tiny", messages=turns, tools=[TIDES]).choices[0].message
    (call,) = first.tool_calls
    turns += [first, {"role": "tool", "tool_call_id": call.id, "content": "06:10"}]
    chunks = create(model="tiny", messages=turns, tools=[TIDES], stream=True)
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return first.reasoning_content, json.loads(call.function.arguments), answer


def loop_through_responses(server):
    options = {"model": "tiny", "tools": [{"type": "function", **TIDES["function"]}]}
    thought, call = server.client.responses.create(input=[USER], **options).output
    given = {"type": "function_call_output", "call_id": call.call_id, "output": "06:10"}
    with server.client.responses.stream(input=[USER, thought, call, given], **options) as events:
        answer = events.get_final_response().output_text
    return thought.content[0].text, json.loads(call.arguments), answer


def loop_through_messages(server):
    tool = {"name": "tides", "input_schema": TIDES["function"]["parameters"]}
    options = {"model": "tiny", "max_tokens": 300, "tools": [tool]}
    options["thinking"] = {"type": "enabled", "budget_tokens": 200}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        thought, call = client.messages.create(messages=[USER], **options).content
        given = {"type": "tool_result", "tool_use_id": call.id, "content": "06:10"}
        turns = [USER, said("assistant", [thought, call]), said("user", [given])]
        with client.messages.stream(messages=turns, **options) as events:
            return thought.thinking, call.input, events.get_final_text()


@pytest.mark.parametrize("loop", [loop_through_chat, loop_through_responses, loop_through_messages])
def test_each_route_runs_a_loop_of_reasoning_and_calls(target, start, words, loop):
    def says(prompt):
        return THOUGHT + (f"{FINAL}Six.<|return|>" if "06:10" in prompt else f"{CALL}<|call|>")

    server = start(loaded=actors.loaded(target, says, words))
    assert loop(server) == ("Hm.", ARGUMENTS, "Six.")
    assert f"{THOUGHT}{OTHER_CALL}<|call|>" in words.decode(server.model.prompts[-1])


def test_inline_reasoning_has_the_usual_tags(target, start, words):
    loaded = actors.loaded(target, f"{THOUGHT}{FINAL}Six.<|return|>", words)
    create = start(loaded=loaded, inline_reasoning=True).client.chat.completions.create
    message = create(model="tiny", messages=[USER]).choices[0].message
    assert message.content == "<think>Hm.</think>Six."
