import json

import numpy as np
import pytest

from foretell.chat.arguments import Tagged
from foretell.chat.chat import Chat
from foretell.chat.formats import FORMATS, HERMES, relatives
from foretell.chat.parser import Expectation, ReplyParser, ThinkTags
from foretell.chat.tools import Offer
from foretell.core.results import as_message
from foretell.text.lark import Lark
from foretell.text.tokenizer import Tokenizer

import actors

PLACE = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
TOOLS = [
    actors.tool("write", path="string", text="string", count="integer", force="boolean"),
    actors.tool("plan.trip-2", stops={"type": "array", "items": PLACE}, mode={"enum": ["a", "b"]}),
    {"name": "now"},
]
OFFER = Offer.read(TOOLS, None, None)
BITS = ["a", " ", "\n", '"', "\\", "'", "é🦜", "{", "}", "7", "true", "</tool_call>", "<tool_call>"]
BITS += ["</think>", "[TOOL_CALLS]", "</parameter>x", "</function>", "</arg_value>x", "]", ", "]
NAMES = [each.spelling[:44] for each in FORMATS]


def random_calls(random):
    def text():
        return "".join(random.choice(BITS, random.integers(0, 7)))

    choices = [
        ("write", {"path": "007", "text": text(), "count": -3, "force": bool(random.integers(2))}),
        ("plan.trip-2", {"mode": "a", "stops": [{"x": 1.5e-7}, {"x": 2}][: random.integers(3)]}),
        ("now", {}),
    ]
    return [choices[index] for index in random.integers(0, 3, random.integers(1, 4))]


def read(pieces, format=HERMES, **settings):
    settings = {"think": ThinkTags(), "offer": OFFER} | settings
    parser = ReplyParser(Expectation(formats=relatives(format), **settings))
    parts = [part for piece in pieces for part in parser.push(piece, last=False)]
    message = as_message([*parts, *parser.push("", last=True)])
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls


@pytest.mark.parametrize("format", FORMATS, ids=NAMES)
def test_what_is_written_is_read_back_however_it_is_cut(format):
    random = np.random.default_rng(0)
    for _ in range(12):
        calls, content = random_calls(random), "I < you [x]." * bool(format.trigger)
        thought = f"Not {format.write([('now', {})])}"
        text = f"<think>\n{thought}\n</think>\n\n{content}\n{format.write(calls)}\n"
        cuts = [0, *sorted(random.integers(0, len(text), 20)), len(text)]
        whole = read([text], format)
        assert (
            whole
            == read(text, format)
            == read(map(text.__getitem__, map(slice, cuts, cuts[1:])), format)
        )
        assert whole[:2] == (thought, content)
        assert [(name, json.loads(arguments)) for name, arguments in whole[2]] == calls


@pytest.mark.parametrize("format", FORMATS, ids=NAMES)
def test_arguments_stream_and_a_call_that_is_cut_off_is_never_valid(format):
    text = format.write([("write", {"path": "a", "text": "rm -rf /tmp/build"})])
    ((_, arguments),) = read([text[: text.index("tmp/")]], format)[2]
    assert arguments == '{"path": "a", "text": "rm -rf /'
    for end in range(text.index("build") + 5):
        assert not any(each.endswith("}") for _, each in read([text[:end]], format)[2])


@pytest.mark.parametrize("format", FORMATS, ids=NAMES)
def test_the_grammar_takes_what_fits_the_schema_and_nothing_else(format):
    words = Tokenizer("words", actors.words())
    chat, lark = Chat(words, len(words.inner), frozenset([257])), Lark()
    compiled = chat.grammars.compile(lark, format.rule(lark, OFFER, triggered=False))

    def takes(calls):
        tokens, matcher = (
            words.encode(format.write(calls), special=False),
            compiled.start.deep_copy(),
        )
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    fitting = {"path": "a", "text": "b\n<c>", "count": 2, "force": True}
    trip = {"stops": [{"x": 1.5}], "mode": "b"}
    assert takes([("write", fitting), ("plan.trip-2", trip), ("now", {})])
    assert not takes([("erase", {})])
    assert not takes([("write", fitting | {"count": "many"})])
    assert not takes([("plan.trip-2", trip | {"mode": "c"})])
    assert not takes([("plan.trip-2", {"mode": "b"})])


CALL = '<tool_call>\n{"name": "now", "arguments": {"at": "Köln"}}\n</tool_call>'
NOW = ("now", '{"at": "Köln"}')


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [NOW, NOW]),
        (f"{CALL} Done.", " Done.", [NOW]),
        (CALL.removesuffix("</tool_call>"), "", [NOW]),
        ("a < b <tool_ \n", None, []),
        ("x <tool_call>oops</tool_call> y", None, []),
        (CALL[:24], "", []),
        ("a <think>b</think> c", None, []),
        (f"<think>Hm.{CALL}\n{CALL}\n", "", [NOW, NOW]),
        (f"<think>{CALL} No.", "", []),
        (f"<think>{CALL[:-3]}", "", []),
        (f"<think>{CALL}\n</think>", "", []),
        (f"<think>Use <tool_call>.</think>{CALL}", "", [NOW]),
        ("<tool_call>{'arguments': {'at': 'K\\xf6ln',}, 'name': 'now'}</tool_call>", "", [NOW]),
        ('<tool_call>{"name":"now","arguments":"{\\"at\\":\\"Köln\\"}"}</tool_call>', "", [NOW]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ("<tool_call>\n<function=now>\n</function>\n</tool_call>", "", [("now", "{}")]),
    ],
)
def test_what_models_really_write(text, content, calls):
    assert read(text) == read([text])
    assert read(text)[1] == (text if content is None else content)
    assert read(text)[2] == calls


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "parameters": {}}', '{"name": "now"}', '{"a": 1}']
)
def test_bare_json_is_a_call_only_to_a_known_tool(text):
    bare = next(each for each in FORMATS if not each.trigger)
    assert read(text, bare) == (None, text, [])


def test_endless_nesting_ends_the_call():
    ((_, arguments),) = read(['<tool_call>{"name": "now", "arguments": ' + '{"a":' * 9999])[2]
    assert arguments.count("{") == 64


TAGGED = [each for each in FORMATS if isinstance(each.arguments, Tagged)]


@pytest.mark.parametrize("format", TAGGED, ids=lambda each: each.spelling[:44])
@pytest.mark.parametrize("missing", range(4))
def test_a_missing_closing_tag_swallows_nothing(format, missing):
    quoted = format.arguments.write({"other": ""}).partition(format.arguments.after)[0] + "b"
    calls = [("write", {"path": "a", "text": quoted}), ("write", {"count": 2, "text": "c"})]
    tag = format.arguments.after.removesuffix("\n").removeprefix("\n")
    pieces = format.write(calls).replace("\n" + tag, tag).split(tag)
    text = tag.join(pieces[: missing + 1]) + tag.join(pieces[missing + 1 :])
    assert read(text, format) == read([text], format)
    assert [(name, json.loads(given)) for name, given in read(text, format)[2]] == calls


def test_a_second_call_that_breaks_off_in_a_list_is_a_fault():
    listed = next(each for each in FORMATS if each.section[0] == "[TOOL_CALLS][")
    parser = ReplyParser(Expectation(formats=[listed], offer=OFFER))
    parser.push(listed.write([("now", {})] * 2)[:-20], last=True)
    assert "breaks off" in parser.fault
