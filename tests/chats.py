"""Messages, a tool and templates that the tests of conversations share."""

import json
from typing import Literal

import pydantic

from foretell.chat.chat import Asked, Chat
from foretell.chat.tools import Offer
from foretell.text.tokenizer import Tokenizer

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

# Model-written templates with the habits of four families.
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_ANSWER = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"

# One system message, no ids, and reasoning only since the last message of the user's.
QWEN = (
    actors.TOOLS_AS_JSON
    + "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index %}{% endif %}{% endfor %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('one system') }}{% endif %}"
    "<|open|>{{ m.role }}:{% if loop.index > last.user %}" + actors.THOUGHT + "{% endif %}"
    "{{ m.content.split('</think>')[-1] | trim if m.role == 'assistant' else m.content | trim }}"
    + _CALLS
    + actors.AS_HERMES
    + "{% endfor %}<|shut|>{% endfor %}"
    + _ANSWER
)
# A schema in its own words, without references or an argument named `description`. No system
# role, and a turn's text after its calls.
GEMMA = (
    "{% macro show(s) %}{{ s.type | upper }} {{ s.description }}{% if s.type == 'object' %}("
    "{% for k, v in (s.properties or {}) | dictsort if k != 'description' %}{{ k }}:{{ show(v) }},"
    "{% endfor %}){% elif s.type == 'array' %}[{{ show(s['items']) }}]{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ t.function.name }} {{ t.function.description }} "
    "{{ show(t.function.parameters) }}<tool|>{% endfor %}"
    "{% for m in messages if m.role != 'system' %}<|open|>{{ m.role }}:"
    + _CALLS
    + STYLES["gemma"][0]
    + "{% endfor %}{{ m.content | trim }}<|shut|>{% endfor %}"
    + _ANSWER
)
# One call a turn and no text beside it. Results are written as JSON.
LLAMA = (
    actors.TOOLS_AS_JSON + "{% for m in messages %}<|open|>{{ m.role }}:{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    + _CALLS
    + STYLES["llama"][0]
    + "{% endfor %}{% elif m.role == 'tool' %}{{ m.content | tojson(ensure_ascii=true) }}"
    "{% else %}{{ m.content | trim }}{% endif %}<|shut|>{% endfor %}" + _ANSWER
)
# Users and answers by turns, not counting calls and results. Ids of nine characters, and the system
# message only in a user's message that comes last.
MISTRAL = (
    "{% if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}{% set n = namespace(turns=0) %}"
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% for m in messages[(system is not none) | int:] %}"
    "{% if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != ['user', 'assistant'][n.turns % 2] %}{{ raise_exception('turns') }}{% endif %}"
    "{% set n.turns = n.turns + 1 %}{% endif %}{% if m.role == 'user' %}[INST]"
    "{{ system ~ '\n\n' if system and loop.last }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]{% elif m.tool_calls %}"
    + _CALLS
    + STYLES["mistral"][0]
    + "{% endfor %}<|shut|>{% else %}{{ m.content }}<|shut|>{% endif %}{% endfor %}"
)
FAMILIES = {"qwen": QWEN, "gemma": GEMMA, "llama": LLAMA, "mistral": MISTRAL}


def prompter(template):
    """A function from messages to the text of their prompt. It needs no model."""
    words = actors.words(template)
    chat = Chat(Tokenizer("tiny", words), len(words), frozenset([words.eos_token_id]))

    def prompt(*messages, tools=(), think=None, **variables):
        offer = Offer.read(tools, None, None)
        return chat.prepare(Asked(messages, variables, offer, think=think)).text

    return prompt


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(content="", **ports):
    """A turn that calls `tides` for each port, with the keyword as the call's id."""
    each = (
        {"id": key, "function": {"name": "tides", "arguments": {"port": port}}}
        for key, port in ports.items()
    )
    return said("assistant", content, tool_calls=list(each))


def result(call_id, content):
    return said("tool", content, tool_call_id=call_id)
