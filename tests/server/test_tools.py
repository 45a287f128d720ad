import json

import openai
import pytest

from foretell.server.tools import CallParser

import tiny

TEMPLATE = (
    "{% if tools %}Write <tool_call> to use "
    "{{ tools | map(attribute='function.name') | list }}{% endif %}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.arguments.unit.upper() }}{% endfor %}{% endfor %}"
)
UNIT = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "$defs": {"unit": {"enum": ["celsius", "kelvin"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": UNIT}} for name in ("air", "sea")
]
CALL = '<tool_call>\n{"name": "air", "arguments": {"at": "Köln"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", 2),
        (f"{CALL} Done.", " Done.", 1),
        (CALL.removesuffix("</tool_call>"), "", 1),
        ("a < b <tool_ \n", "a < b <tool_ \n", 0),
        ("x <tool_call>oops</tool_call> y", "x <tool_call>oops</tool_call> y", 0),
        (CALL[:30], CALL[:30], 0),
    ],
)
def test_parsing_does_not_depend_on_how_the_text_arrives(text, content, count):
    for size in (1, 2, 7, 999):
        parser = CallParser(opened=False)
        starts = range(0, len(text), size)
        parts = [parser.push(text[at : at + size], last=at + size >= len(text)) for at in starts]
        assert "".join(part for part, _ in parts) == content
        calls = [call["function"] for _, some in parts for call in some]
        assert calls == [{"name": "air", "arguments": '{"at": "Köln"}'}] * count


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sea"}}])
def test_a_forced_call_streamed_and_not_and_its_answer(start, reference, tmp_path, choice):
    client = start(tiny.save(reference, tmp_path, words=tiny.tokenizer(template=TEMPLATE))).client
    messages = [{"role": "user", "content": "How warm?"}]
    options = {"model": "tiny", "messages": messages, "tools": TOOLS, "max_tokens": 90}
    whole = client.chat.completions.create(tool_choice=choice, **options).choices[0]
    with client.chat.completions.stream(tool_choice=choice, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,), (other,) = whole.message.tool_calls, streamed.message.tool_calls
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == (
        "tool_calls",
        "tool_calls",
        None,
    )
    assert (call.function.name, call.function.arguments) == (
        other.function.name,
        other.function.arguments,
    )
    assert json.loads(call.function.arguments)["unit"] in ("celsius", "kelvin")
    assert choice == "required" or call.function.name == "sea"
    messages += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    assert client.chat.completions.create(**options).choices[0].message.content


def test_a_template_that_takes_no_tools(client):
    with pytest.raises(openai.BadRequestError, match="takes no tools"):
        client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "x"}], tools=TOOLS
        )
