"""Messages as clients send them, made into the one shape that templates are given.

Content is a string, roles are system, user, assistant and tool, calls are under `tool_calls` with
their arguments as an object, and reasoning is under `reasoning_content`. Other keys pass through.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from foretell.chat.contents import text_of
from foretell.chat.pairing import SPARE_ID, Turn, paired
from foretell.core import checks
from foretell.core.errors import ForetellError

__all__ = ["Turn", "normalized"]

_ROLES = {"developer": "system", "function": "tool"}


def normalized(messages: Sequence[object]) -> list[Turn]:
    turns = list(paired([_turn(message, index) for index, message in enumerate(messages)]))
    named = [turn for turn in turns if turn["role"] == "user" and turn.get("name")]
    if len({str(turn["name"]) for turn in named}) > 1:  # templates do not say who spoke
        for turn in named:
            turn["content"] = f"{turn['name']}: {turn['content']}"
    return turns


def _turn(message: object, index: int) -> Turn:
    if hasattr(message, "model_dump"):  # as an OpenAI client returned it
        message = message.model_dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ForetellError("every chat message must be a dictionary with a role")
    if not message.keys() & {"content", "tool_calls", "function_call", "reasoning_content"}:
        raise ForetellError("every chat message must have content")
    turn = {key: value for key, value in message.items() if value is not None}
    turn["role"] = _ROLES.get(turn["role"], turn["role"])
    turn["content"] = text_of(
        turn.get("content", turn.get("refusal")), from_tool=turn["role"] == "tool"
    )
    if "tool_call_id" in turn:
        turn["tool_call_id"] = str(turn["tool_call_id"])
    if reasoning := turn.pop("reasoning_content", None) or turn.get("reasoning"):
        turn["reasoning_content"] = text_of(reasoning)
    legacy = turn.pop("function_call", None)
    calls = turn.pop("tool_calls", None) or ([legacy] if legacy else [])
    if not isinstance(calls, list | tuple):
        raise checks.refusal("tool_calls", "a list", calls)
    if calls:
        turn["tool_calls"] = [_call(call, f"{SPARE_ID}{index}_{n}") for n, call in enumerate(calls)]
    return turn


def _call(call: Any, spare_id: str) -> Turn:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            function = {"name": name, "arguments": _arguments(function.get("arguments"))}
            return {"id": str(call.get("id") or spare_id), "type": "function", "function": function}
    raise checks.refusal("each of tool_calls", "an object with a function's name", call)


def _arguments(given: Any) -> Mapping[str, Any]:
    """A call that the model cut off must not end the conversation, so its text is kept."""
    for _ in range(2):  # clients may encode them twice
        if isinstance(given, str):
            with suppress(ValueError, RecursionError):
                given = json.loads(given.strip() or "{}")
    return given if isinstance(given, Mapping) else {"unparsed": given} if given else {}
