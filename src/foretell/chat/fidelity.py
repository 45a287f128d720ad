"""The check that a prompt says what the conversation said.

Templates rightly trim, indent, quote and escape, so only letters and digits are compared.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foretell.chat.messages import Turn
from foretell.chat.parser import ThinkTags

Lost = tuple[str, str]  # a text, and what it is from

_ESCAPE = re.compile(r"\\++(?:u([0-9a-f]{4})|x([0-9a-f]{2})|U[0-9a-f]{8}|[bfnrt])?")
_ENTITY = re.compile(r"&(?:amp;)*+(?:(?:lt|gt|#34|#39);)?")
_SWITCH = re.compile(r"/(?:no_?)?think|/system_override")  # a template obeys and removes these
_WORD = re.compile(r"[^\W_\U00010000-\U0010ffff]+")


def words(text: str) -> list[str]:
    """They are the same however a template has quoted or escaped the text."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1] or found[2] or "20", 16)), text)
    return _WORD.findall(_ENTITY.sub(" ", _SWITCH.sub("", text)))


def first_lost(
    prompt: str, turns: Sequence[Turn], tools: Sequence[str], think: ThinkTags | None
) -> Lost | None:
    """The first text that is not in the prompt, or not in its place."""
    found = words(prompt)
    return _out_of_place("".join(found), turns, think or ThinkTags()) or _missing(
        Counter(found), turns, tools
    )


def _out_of_place(letters: str, turns: Sequence[Turn], think: ThinkTags) -> Lost | None:
    at = 0
    for index, turn in enumerate(turns):
        content, calls = turn["content"], turn.get("tool_calls", ())
        if turn["role"] == "assistant":  # a template may leave out reasoning
            content = content.rpartition(think.closer)[2].partition(think.opener)[0]
        # Gemma 4 writes a text after its calls, and Mistral moves the system message down.
        may_move = bool(calls) or (index, turn["role"]) == (0, "system")
        for n, text in enumerate([content, *(call["function"]["name"] for call in calls)]):
            wanted = "".join(words(text))
            if (start := letters.find(wanted, at)) < 0:
                return text, f"a message with the role {turn['role']}"
            if n or not may_move:
                at = start + len(wanted)
    return None


def _missing(unused: Counter[str], turns: Sequence[Turn], tools: Sequence[str]) -> Lost | None:
    """Of the tools' names and the calls' arguments, which a template may sort."""
    wanted = [(name, "the tools") for name in tools]
    for turn in turns:
        for function in (call["function"] for call in turn.get("tool_calls", ())):
            source = f"a call to {function['name']}"
            wanted += [(text, source) for text in _leaves(function["arguments"])]
    for text, source in wanted:
        unused.subtract(needed := words(text))
        if any(unused[word] < 0 for word in needed):
            return text, source
    return None


def _leaves(value: Any) -> Iterator[str]:
    """But for true, false and null, which each format spells in its own way."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    elif not isinstance(value, bool | None):
        yield str(value)
