import json
from typing import Literal

import pytest

from actors import actor, last_prompt, template, tool, words
from chats import ARGUMENTS, CALL, OPENS, RESULT, STYLES, TIDES, USER, Tide, calling, calls_of


@pytest.mark.parametrize("style", STYLES)
def test_what_a_template_renders_is_parsed_back_and_extends_the_cached_prefix(target, style):
    call, special = STYLES[style]
    tokenizer = words(template(call), special)
    turn = calling(reasoning_content="Hm.", content="")
    turn["tool_calls"][0]["id"] = "123456789"
    rendered = tokenizer.apply_chat_template([turn], tokenize=False)
    llm = actor(target, rendered.removeprefix("<|open|>assistant\n"), tokenizer)
    pieces = list(llm.stream([USER], tools=[TIDES]))
    result = pieces[-1].result
    assert (result.message["content"], calls_of(result.message)) == ("", [("tides", ARGUMENTS)])
    assert (
        "".join(piece.reasoning for piece in pieces) == result.message["reasoning_content"] == "Hm."
    )
    assert result.stats.accepted
    assert result.message == llm.generate([USER], tools=[TIDES], draft=None).message
    later = llm.generate([USER, result.message, RESULT], tools=[TIDES], max_tokens=1).stats
    assert later.cached_tokens == result.stats.prompt_tokens + len(result.tokens) - 1


@pytest.mark.parametrize("style", STYLES)
def test_a_required_call_is_made_in_the_templates_format(target, style):
    call, special = STYLES[style]
    llm = actor(target, "<think>No.</think>I refuse.", words(template(call), special))
    tools = [TIDES, tool("air", unit={"enum": ["C", "K"]}, exact="boolean")]
    result = llm.generate([USER], tools=tools, tool_choice={"function": {"name": "air"}})
    ((name, arguments),) = calls_of(result.message)
    assert (name, arguments["unit"] in "CK", type(arguments["exact"])) == ("air", True, bool)
    assert (result.message["reasoning_content"], result.finish_reason) == ("No.", "stop")


@pytest.mark.parametrize(("says", "strict"), [(CALL.replace("3", '"3"'), True), (CALL, False)])
def test_strict_holds_a_call_to_its_schema(target, says, strict):
    tools = [TIDES["function"] | {"strict": strict}]
    ((_, arguments),) = calls_of(actor(target, says).generate([USER], tools=tools).message)
    assert isinstance(arguments["days"], int)


def test_one_call_at_most_and_calls_beside_a_schema(target):
    llm = actor(target, f"{CALL}\n{CALL}")
    count = lambda **options: len(calls_of(llm.generate([USER], tools=[TIDES], **options).message))  # noqa: E731
    assert [count(), count(parallel_tool_calls=False), count(tool_choice="none")] == [2, 1, 0]
    assert count(response_format=Tide) == 2
    answer = actor(target, "{Prose.").generate(
        [USER], tools=[TIDES], response_format=Tide, tool_choice="auto"
    )
    assert isinstance(answer.parsed, Tide)


def test_a_typed_function_is_a_tool(target):
    def tides(port: str, days: int = 1, unit: Literal["m", "ft"] | None = None):
        """Times of high water.

        Args:
            port: Its name.
        """

    llm = actor(target, CALL)
    assert calls_of(llm.generate([USER], tools=[tides]).message) == [("tides", ARGUMENTS)]
    (listed,) = json.loads(last_prompt(llm).partition("\n")[2].partition("<|shut|>")[0])
    schema = listed["function"]["parameters"]
    assert (listed["function"]["description"], schema["required"]) == (
        "Times of high water.",
        ["port"],
    )
    assert schema["properties"]["port"] == {"type": "string", "description": "Its name."}


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_split_capped_switched_and_free_of_the_schema(target, opened, special):
    says = "<think>" * (not opened) + 'Neap or spring?</think>\n\n{"state": "low"}'
    llm = actor(target, says, words(OPENS if opened else None, special))
    whole = llm.generate([USER], response_format=Tide)
    assert whole.message == {
        "role": "assistant",
        "reasoning_content": "Neap or spring?",
        "content": '{"state": "low"}',
    }
    assert whole.parsed == Tide(state="low")
    assert "Neap" in whole.text
    assert llm.generate([USER], think=4).message == whole.message | {"reasoning_content": "Neap"}
    off = llm.generate([USER], think=False, response_format=Tide)
    assert (off.text[0], off.parsed is not None) == ("{", True)
    assert last_prompt(llm).rstrip().endswith("</think>")
    assert llm.generate([USER], response_format=Tide, max_tokens=5).parsed is None


def test_a_final_message_is_continued(target):
    llm = actor(target, " at six.")
    turns = [USER, {"role": "assistant", "content": "High water"}]
    assert llm.generate(turns, continue_final_message=True).message["content"] == " at six."
    assert last_prompt(llm).endswith("assistant\nHigh water")


def test_a_turn_ends_with_the_templates_token_and_a_stop_may_spell_a_special_one(target):
    llm = actor(target, "One<|open|>two")
    assert (llm.generate([USER]).text, llm.generate([USER]).finish_reason) == ("Onetwo", "stop")
    assert llm.generate([USER], stop="e<|open|>").text == "On"
    assert llm.generate([USER], stop="et").text == "On"


def test_a_declared_response_template_is_used(target):
    tokenizer = words(template(call="", thought="", begun=""), special=("<do>", "</do>"), added=())
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    thinking = {"open": "((", "close": "))", "content": "text"}
    fields = {"tool_calls": calls, "reasoning_content": thinking, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|open|>assistant\n", "fields": fields}
    says = f"((Hm.))Look.<do>{json.dumps({'name': 'tides', 'arguments': ARGUMENTS})}</do>"
    message = actor(target, says, tokenizer).generate([USER], tools=[TIDES]).message
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Look.")
    assert calls_of(message) == [("tides", ARGUMENTS)]


def test_an_unknown_format_is_replaced(target):
    llm = actor(target, CALL, words(template("RUN {{ f.name }} WITH {{ f.arguments }}")))
    assert calls_of(llm.generate([USER, calling(), RESULT], tools=[TIDES]).message)
    assert "RUN" not in last_prompt(llm)


def test_schemas_that_libraries_write_and_forced_text_that_spells_an_added_token(target):
    branches = [
        {"type": "object", "properties": {"a": {"type": kind}}} for kind in ("null", "boolean")
    ]
    properties = {
        "tag": {"const": "<think>"},
        "either": {"oneOf": [each | {"additionalProperties": False} for each in branches]},
        "set": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 1},
        "path": {"type": "string", "format": "file-path", "maxLength": 2},
    }
    schema = tool("x", **properties)["function"]["parameters"] | {"additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    parsed = actor(target).generate([USER], response_format=response_format).parsed
    assert (list(parsed), parsed["tag"]) == (list(properties), "<think>")
