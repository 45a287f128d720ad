"""Turns made to fit a template, so that the model sees all of them.

What the template would drop or refuse is written into the content. Nothing else is changed.
What is added to a turn goes at its end, so that a growing conversation keeps its cached prefix.
"""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from foretell.chat.contents import joined
from foretell.chat.formats import CallFormat
from foretell.chat.harmony import HARMONY
from foretell.chat.messages import Turn
from foretell.chat.probes import Probes

_REMINDER = "system-reminder"  # the tag in which agents send one
_ONLY_REMINDERS = re.compile(rf"(?s)\s*+(?>(?:<{_REMINDER}>.*?</{_REMINDER}>)\s*+)++")


def fitted(turns: Sequence[Turn], probes: Probes, format: CallFormat, listing: str) -> list[Turn]:
    """As near to the template's own ways as its probes allow. `listing` tells of tools."""
    if any(turn["role"] == "system" for turn in turns[1:]) and not probes.takes_later_system:
        turns = _with_one_system(turns)
    turns = _with_listing(turns, listing)
    if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
        turns = _with_calls(_merged(turns, _is_reminder), probes, format)
    turns = _with_system(turns, probes)
    if len(alternating := _merged(turns, _repeats)) < len(turns):
        turns = turns if probes.takes_repeated_roles else alternating
    return _with_reasoning(turns, probes)


def plain(turns: Sequence[Turn], probes: Probes, format: CallFormat, listing: str) -> list[Turn]:
    """What any template takes: the user and the assistant by turns, with nothing but text."""
    turns = _merged(_with_listing(_with_one_system(turns), listing), _is_reminder)
    turns = [_as_user(_with_calls_written(turn, format)) for turn in turns]
    first = int(turns[0]["role"] == "system")
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": ""})
    return _with_reasoning(_merged(_with_system(turns, probes), _repeats), probes)


def _with_listing(turns: Sequence[Turn], listing: str) -> list[Turn]:
    if not listing:
        return list(turns)
    has_system = turns[0]["role"] == "system"
    return [
        _one([*turns[:has_system], {"role": "system", "content": listing}]),
        *turns[has_system:],
    ]


def _with_one_system(turns: Sequence[Turn]) -> list[Turn]:
    """A later system message joins the turn before it. As a user's turn of its own, it would end
    the tool loop, and the template would drop the loop's reasoning."""
    count = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    later = _merged(
        (_tagged(turn, _REMINDER) if turn["role"] == "system" else turn for turn in turns[count:]),
        lambda before, turn: turn["role"] == "system" and before["role"] in ("user", "tool"),
    )
    later = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in later]
    return [_one(turns[:count]), *later] if count else later


def _with_system(turns: list[Turn], probes: Probes) -> list[Turn]:
    has_results = any(turn["role"] == "tool" for turn in turns)
    if turns[0]["role"] != "system" or (
        probes.takes_system_with_results if has_results else probes.takes_system
    ):
        return turns
    count = 2 if len(turns) > 1 and turns[1]["role"] == "user" else 1
    return [_one(turns[:count]) | {"role": "user"}, *turns[count:]]


def _with_calls(turns: list[Turn], probes: Probes, format: CallFormat) -> list[Turn]:
    is_own = probes.call_format is not None or bool(probes.declared)
    if is_own and probes.renders_calls:
        turns = turns if probes.takes_any_id else list(map(_with_short_ids, turns))
        turns = turns if probes.takes_parallel_calls else list(_one_call_a_turn(turns))
        if format is HARMONY:
            turns = list(_with_text_apart(turns))
        elif not probes.takes_text_with_calls:
            turns = [_with_calls_written(t, format) if t["content"].strip() else t for t in turns]
    else:
        turns = [_with_calls_written(turn, format) for turn in turns]
    if not (is_own and probes.takes_results):
        return _merged(map(_as_user, turns), _repeats)
    if probes.takes_user_after_result:
        return turns
    return _merged(
        turns,
        lambda before, turn: (before["role"], turn["role"]) == ("tool", "user"),
        lambda turn: _tagged(turn, "user"),
    )


def _with_text_apart(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Harmony's template writes the text beside a call in place of its reasoning, and drops it once
    an answer follows. So until then it joins the reasoning, and afterwards it is a turn itself."""
    is_answer = [turn["role"] == "assistant" and "tool_calls" not in turn for turn in turns]
    last_answer = max((at for at, answers in enumerate(is_answer) if answers), default=0)
    for at, turn in enumerate(turns):
        if "tool_calls" not in turn or not turn["content"]:
            yield turn
        elif at < last_answer:
            yield from ({"role": "assistant", "content": turn["content"]}, turn | {"content": ""})
        else:
            reasoning = joined([turn.get("reasoning_content", ""), turn["content"]])
            yield turn | {"content": "", "reasoning_content": reasoning}


def _with_calls_written(turn: Turn, format: CallFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    turn = dict(turn)
    functions = (call["function"] for call in turn.pop("tool_calls"))
    written = format.write([(each["name"], each["arguments"]) for each in functions])
    return turn | {"content": "\n".join(filter(None, [turn["content"], written]))}


def _as_user(turn: Turn) -> Turn:
    return _tagged(turn, "tool_response") | {"role": "user"} if turn["role"] == "tool" else turn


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
    waiting: deque[Turn] = deque()
    for turn in turns:
        if turn["role"] != "tool":
            yield from waiting
            first, *rest = turn.get("tool_calls", [None])
            waiting = deque({"role": "assistant", "content": "", "tool_calls": [c]} for c in rest)
            yield turn | {"tool_calls": [first]} if first else turn
        else:
            yield turn
            if waiting:
                yield waiting.popleft()
    yield from waiting


def _with_reasoning(turns: list[Turn], probes: Probes) -> list[Turn]:
    return [
        turn | {probes.reasoning_key: turn["reasoning_content"]}
        if "reasoning_content" in turn and probes.reasoning_key
        else turn
        for turn in turns
    ]


def _is_reminder(before: Turn, turn: Turn) -> bool:
    """Agents also send one as a user's text, straight after a result."""
    roles = (before["role"], turn["role"])
    return roles == ("tool", "user") and bool(_ONLY_REMINDERS.fullmatch(turn["content"]))


def _repeats(before: Turn, turn: Turn) -> bool:
    return before["role"] == turn["role"] != "tool" and "tool_calls" not in before


def _merged(
    turns: Iterable[Turn],
    joins: Callable[[Turn, Turn], bool],
    joining: Callable[[Turn], Turn] = dict,
) -> list[Turn]:
    """A turn that `joins` the one before it becomes a part of it, as `joining` writes it."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if groups and joins(groups[-1][-1], turn):
            groups[-1].append(joining(turn) | {"role": groups[-1][0]["role"]})
        else:
            groups.append([turn])
    return list(map(_one, groups))


def _one(turns: Sequence[Turn]) -> Turn:
    """The first's fields, with the texts of all."""
    one = {key: value for turn in reversed(turns) for key, value in turn.items()}
    for key in one.keys() & {"content", "reasoning_content"}:
        one[key] = joined(turn.get(key, "") for turn in turns)
    return one


def _tagged(turn: Turn, tag: str) -> Turn:
    if tag == _REMINDER and _ONLY_REMINDERS.fullmatch(turn["content"]):
        return turn
    return turn | {"content": f"<{tag}>\n{turn['content']}\n</{tag}>"}
