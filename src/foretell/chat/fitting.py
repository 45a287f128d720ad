"""Turns made to fit a template, so that the model sees all of them.

What the template would drop or refuse is written into the content. Nothing else is changed.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

from foretell.chat.formats import CallFormat
from foretell.chat.literals import as_json
from foretell.chat.messages import Turn
from foretell.chat.probes import Probes
from foretell.chat.tools import Tool


def fitted(
    turns: Sequence[Turn], probes: Probes, format: CallFormat, unlisted: Sequence[Tool]
) -> list[Turn]:
    """`unlisted` are tools of which the template will not tell the model."""
    turns = [dict(turn) for turn in turns]
    for turn in turns:
        if "reasoning_content" in turn and probes.reasoning_key:
            turn[probes.reasoning_key] = turn["reasoning_content"]
    if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
        turns = _with_calls(turns, probes, format)
    if unlisted:
        listing = {"role": "system", "content": _instructions(unlisted, format)}
        has_system = turns[0]["role"] == "system"
        turns[:has_system] = [_joined(turns[0], listing) if has_system else listing]
    turns = _with_system(turns, probes)
    repeated = any(a["role"] == b["role"] != "tool" for a, b in pairwise(turns))
    return _alternating(turns) if repeated and not probes.takes_repeated_roles else turns


def _instructions(tools: Sequence[Tool], format: CallFormat) -> str:
    example = format.write([("tool_name", {"argument_name": "value"})])
    return (
        "You can use these tools:\n"
        + "\n".join(as_json(tool.function) for tool in tools)
        + f"\n\nTo use one, write a call in this form:\n{example}\n"
        + "You will then be given its result. If you need no tool, answer as usual."
    )


def _with_calls(turns: list[Turn], probes: Probes, format: CallFormat) -> list[Turn]:
    is_own = probes.call_format is not None or bool(probes.declared)
    if is_own and probes.renders_calls:
        turns = turns if probes.takes_any_id else list(map(_with_short_ids, turns))
        turns = turns if probes.takes_parallel_calls else list(_one_call_a_turn(turns))
    else:
        for turn in turns:
            if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
                written = format.write([(call["name"], call["arguments"]) for call in calls])
                turn["content"] = "\n".join(filter(None, [turn["content"], written]))
    if is_own and probes.takes_results:
        return turns
    for turn in turns:
        if turn["role"] == "tool":
            turn |= {
                "role": "user",
                "content": f"<tool_response>\n{turn['content']}\n</tool_response>",
            }
    return _alternating(turns)


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates want nine letters and digits."""

    def short(given: object) -> str:
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if "tool_calls" in turn:
        return turn | {"tool_calls": [c | {"id": short(c["id"])} for c in turn["tool_calls"]]}
    return (
        turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn
    )


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Splits a turn of several calls, putting each after the result of the one before."""
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            yield from waiting
            first, *rest = turn.get("tool_calls", [None])
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in rest]
            yield turn | {"tool_calls": [first]} if first else turn
        else:
            yield turn
            yield from waiting[:1]
            del waiting[:1]
    yield from waiting


def _with_system(turns: list[Turn], probes: Probes) -> list[Turn]:
    if any(turn["role"] == "system" for turn in turns[1:]) and not probes.takes_later_system:
        while len(turns) > 1 and turns[0]["role"] == turns[1]["role"] == "system":
            turns[:2] = [_joined(*turns[:2])]
        for turn in turns[1:]:
            turn["role"] = "user" if turn["role"] == "system" else turn["role"]
    if turns[0]["role"] == "system" and not probes.takes_system:
        has_user = len(turns) > 1 and turns[1]["role"] == "user"
        first = turns[0] | {"role": "user"}
        turns[: 1 + has_user] = [_joined(first, turns[1]) if has_user else first]
    return turns


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for turn in turns:
        same = merged and merged[-1]["role"] == turn["role"] != "tool"
        if same and "tool_calls" not in merged[-1]:
            turn = _joined(merged.pop(), turn)
        merged.append(turn)
    return merged


def _joined(first: Turn, second: Turn) -> Turn:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return first | second | {"content": content}
