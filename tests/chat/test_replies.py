"""A reply is whole, or says that it is not."""

import pydantic
import pytest

from foretell.core.errors import AnswerError, ForetellError

from actors import actor, last_prompt, template, tool, words
from chats import ARGUMENTS, CALL, OPENS, STYLES, TIDES, USER, Tide, calling, calls_of


def caller(target, style, cut=lambda call: call):
    """A model that writes a call as its template does."""
    call, special = STYLES[style]
    tokenizer, turn = words(template(call), special), calling(content="")
    turn["tool_calls"][0]["id"] = "123456789"
    rendered = tokenizer.apply_chat_template([turn], tokenize=False)
    says = rendered.removeprefix("<|open|>assistant\n").removesuffix("<|shut|>")
    return actor(target, cut(says), tokenizer)


def declared():
    tokenizer = words(template(call="", thought="", begun=""), special=("<do>", "</do>"), added=())
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    thinking = {"open": "((", "close": "))", "content": "text"}
    fields = {"tool_calls": calls, "reasoning_content": thinking, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|open|>assistant\n", "fields": fields}
    return tokenizer


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.mark.parametrize("stop", ["\n", "Q:", "think", ">"])
@pytest.mark.parametrize("opened", [False, True])
def test_a_stop_string_acts_on_the_answer_alone(target, opened, stop):
    kept = "<think>" * (not opened) + f"A{stop}B\n</think>\n\nSix."
    llm = actor(target, f"{kept}{stop}Seven.", words(OPENS if opened else None))
    pieces = list(llm.stream([USER], stop=stop))
    result = pieces[-1].result
    assert (result.message["reasoning_content"], result.message["content"]) == (f"A{stop}B", "Six.")
    assert "".join(piece.content for piece in pieces) == "Six."
    assert "".join(piece.text for piece in pieces) == result.text == kept
    assert result.tokens == llm.generate([USER], stop=stop, draft=None).tokens


def test_a_stop_string_acts_on_the_answer_of_a_declared_format(target):
    result = actor(target, "((Q: 6?))Six. Q: 7?", declared()).generate([USER], stop=" Q:")
    assert (result.message["content"], result.text) == ("Six.", "((Q: 6?))Six.")


@pytest.mark.parametrize("style", STYLES)
def test_a_stop_string_leaves_a_call_whole_and_acts_after_it(target, style):
    llm = caller(target, style, lambda call: call + "\nSeen: high")
    result = llm.generate([USER], tools=[TIDES], stop=["Brest", "_", "\nSeen:"])
    assert (result.message["content"], calls_of(result.message)) == ("", [("tides", ARGUMENTS)])
    assert "Seen" not in result.text


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_breaks_off_fails_unless_a_limit_cut_it(target, style):
    llm = caller(target, style, lambda call: call[: call.index("est")])
    with pytest.raises(AnswerError, match="'tides' breaks off"):
        llm.generate([USER], tools=[TIDES])
    count = len(llm.generate([USER]).tokens) - 1
    result = llm.generate([USER], tools=[TIDES], max_tokens=count)
    assert result.finish_reason == "length"
    assert result.message["tool_calls"][0]["function"]["arguments"] == '{"port": "Br'


@pytest.mark.parametrize(
    ("says", "named"),
    [
        (CALL[:24], "tool call breaks off"),
        (CALL + "\n<tool_call>", "tool call breaks off"),
        (CALL.replace("3}", "3 days}") + CALL, "malformed"),
        ('<tool_call>{"name": "tides", "arguments": "Brest"}</tool_call>', "not a JSON object"),
    ],
)
def test_a_broken_reply_fails_before_any_later_call(target, says, named):
    parts = []
    with pytest.raises(AnswerError, match=named):  # noqa: PT012
        for piece in actor(target, says).stream([USER], tools=[TIDES], draft=None):
            parts += piece.parts
    assert sum(part.kind == "call" for part in parts) <= 1


def test_a_declared_format_s_call_that_breaks_off_fails(target):
    with pytest.raises(AnswerError, match="response_template"):
        actor(target, '<do>{"name": "tides", "arg', declared()).generate([USER], tools=[TIDES])


@pytest.mark.parametrize("style", STYLES)
def test_a_held_call_is_checked_for_what_no_grammar_enforces(target, style):
    llm = caller(target, style)
    picky = tool("tides", port={"type": "string", "pattern": "^(?!Br)"}, days="integer")["function"]
    assert calls_of(llm.generate([USER], tools=[picky]).message) == [("tides", ARGUMENTS)]
    with pytest.raises(AnswerError, match=r"at \$\.port"):
        llm.generate([USER], tools=[picky | {"strict": True}])
    with pytest.raises(AnswerError, match=r"at \$\.port"):
        llm.generate([USER], tools=[picky], tool_choice="required")


@pytest.mark.parametrize("style", STYLES)
def test_tool_choice_none_keeps_the_prompt_and_bans_a_call(target, style):
    llm = caller(target, style)
    calling = llm.generate([USER], tools=[TIDES])
    prompt = last_prompt(llm)
    result = llm.generate([USER], tools=[TIDES], tool_choice="none", max_tokens=40)
    assert (last_prompt(llm), result.stats.cached_tokens) == (
        prompt,
        len(llm._model.prompts[0]) - 1,
    )
    assert "tool_calls" not in result.message
    assert result.tokens[:20] != calling.tokens[:20]
    assert "tool_call" not in result.text.lower()


def test_tool_choice_none_leaves_other_text_alone(target):
    says = '<think>No <tool_call>.</think><table>{"name": "Ada"}'
    assert actor(target, says).generate([USER], tools=[TIDES], tool_choice="none").text == says


def test_tool_choice_none_tells_a_model_that_knows_no_format_after_the_cached_prefix(target):
    llm = actor(target, CALL, words(template(call="", tools="")))
    llm.generate([USER], tools=[TIDES])
    shared = last_prompt(llm).removesuffix("<|open|>assistant\n")
    llm.generate([USER], tools=[TIDES], tool_choice="none", max_tokens=1)
    assert last_prompt(llm).startswith(shared)
    assert "No tool can be called" in last_prompt(llm).removeprefix(shared)


def test_only_allowed_tools_are_called(target):
    tools = [TIDES, tool("air")]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "air"}]}
    assert calls_of(actor(target, CALL).generate([USER], tools=tools, tool_choice=choice).message)[
        0
    ] == ("air", {})
    bare = caller(target, "xml", lambda call: call.removeprefix("<tool_call>\n"))
    with pytest.raises(AnswerError, match="does not allow"):
        bare.generate([USER], tools=tools, tool_choice=choice)
    with pytest.raises(ForetellError, match="'air', which is not in tools"):
        bare.generate([USER], tools=[TIDES], tool_choice=choice)


def test_an_answer_that_breaks_its_schema_fails(target):
    class Low(Tide):
        @pydantic.field_validator("state")
        def is_low(cls, state):
            assert state == "low", "too wet"

    unique = held_to({"type": "array", "uniqueItems": True})
    assert actor(target, "[1, 2]").generate([USER], response_format=unique).parsed == [1, 2]
    for says, options, named in [
        ("[1, 1]", {"response_format": unique}, "non-unique"),
        ("[1, 2]", {"response_format": unique, "stop": "2"}, "before its JSON is whole"),
        ('"xi"', {"response_format": held_to({"pattern": "^(?!x)"})}, "does not match"),
        ('{"state": "high"}', {"response_format": Low}, "too wet"),
    ]:
        with pytest.raises(AnswerError, match=named):
            actor(target, says).generate([USER], **options)


def test_inline_reasoning_is_no_part_of_the_answer(target):
    says = '<think>Q: hm.</think>\n{"state": "low"}'
    model = actor(target, says)._model
    request = model.request([USER], {"response_format": Tide, "stop": "Q:"}, inline=True)
    result = model.submit([request])[0].result()
    assert (result.message["content"], result.parsed) == (says, Tide(state="low"))


@pytest.mark.parametrize("asks", [False, True])
def test_response_tags_are_dropped_only_where_the_template_asks_for_them(target, asks):
    asking = "{% if thinking %}Answer in <response></response>.{% endif %}"
    says = "<response>a <response>b</response> c</response>"
    llm = actor(target, says, words(asking + template()))
    question = {"role": "user", "content": "Use <response></response> tags."}
    content = llm.generate([question], think=asks or None).message["content"]
    assert content == ("a <response>b</response> c" if asks else says)


def test_reasoning_in_an_unknown_format_is_refused(target):
    thought = "{% if m.reasoning_content %}<a>{{ m.reasoning_content }}<b>{% endif %}"
    llm = actor(target, "<a>Hm.<b>Six.", words(template(thought=thought, begun=""), added=()))
    with pytest.raises(ForetellError, match="--reasoning inline"):
        llm.generate([USER])


def test_reasoning_that_is_never_closed_swallows_nothing(target):
    message = actor(target, "<think>Six.").generate([USER], tools=[TIDES]).message
    assert (message["reasoning_content"], message["content"]) == ("Six.", "")
    message = actor(target, f"<think>Look.\n{CALL}").generate([USER], tools=[TIDES]).message
    assert (message["reasoning_content"], calls_of(message)) == ("Look.", [("tides", ARGUMENTS)])
