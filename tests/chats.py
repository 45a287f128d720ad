"""Messages, a tool and templates that the tests of conversations share."""

import json
from typing import Literal

import pydantic

import actors
from actors import template, tool

USER = {"role": "user", "content": "Tides?"}
TIDES = tool("tides", port="string", days="integer")
ARGUMENTS = {"port": "Brest", "days": 3}
CALL = f'<tool_call>\n{{"name": "tides", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>'
EACH = "{% for k, v in f.arguments | items %}"
# Each family's way to write a call, in a template, and its special tokens.
STYLES = {
    "hermes": (actors.AS_HERMES, ()),
    "llama": ('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', ()),
    "xml": (
        "<tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ k }}>\n{{ v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>",
        (),
    ),
    "mistral": (
        "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "gemma": (
        "<|tool_call>call:{{ f.name }}{{ '{' }}"
        + EACH
        + "{{ k }}:{% set q = '<|\"|>' if v is string else '' %}"
        "{{ q }}{{ v }}{{ q }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "python": (
        "<|tool_call_start|>[{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
}
OPENS = template(begun="<think>\n")


class Tide(pydantic.BaseModel):
    state: Literal["high", "low"]


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def calling(arguments=ARGUMENTS, **more):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "tides", "arguments": arguments},
    }
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "06:10"}
