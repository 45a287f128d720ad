"""Tools' results tied to their calls.

Most templates write no ids, so a model knows a result by its place: the second result after a turn
of calls answers its second call. A result that cannot have that place names its call.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from foretell.chat.literals import as_json
from foretell.core.errors import ForetellError

Turn = dict[str, Any]

SPARE_ID = "call_unnamed_"  # how the id begins of a call that came without one
NO_RESULT = "(This call has not returned a result.)"


def paired(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each result comes out with its call's id and name."""
    known: dict[str, Turn] = {}
    calls: Sequence[Turn] = ()
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            yield from _in_order(list(run), calls, known)
        else:
            for turn in run:
                calls = turn.get("tool_calls", ())
                known.update((call["id"], call) for call in calls)
                yield turn


def _in_order(
    results: Sequence[Turn], calls: Sequence[Turn], known: Mapping[str, Turn]
) -> Iterator[Turn]:
    """`calls` are those of the turn before the results, and `known` are all so far, by id."""
    placed: dict[int, Turn] = {}

    def place(results: Sequence[Turn], key: str, of: Callable[[Turn], str]) -> list[Turn]:
        """Gives each result the first open call that it names, and returns the others."""
        places, left = defaultdict[str, deque[int]](deque), []
        for at, call in enumerate(calls):
            if at not in placed:
                places[of(call)].append(at)
        for result in results:
            if free := places.get(str(result.get(key, ""))):
                placed[free.popleft()] = result
            else:
                left.append(result)
        return left

    left = place(results, "tool_call_id", lambda call: call["id"])
    late = [result for result in left if result.get("tool_call_id") in known]
    left = [result for result in left if result.get("tool_call_id") not in known]
    _refuse_guess(left, [call for at, call in enumerate(calls) if at not in placed])
    left = place(left, "name", lambda call: call["function"]["name"])
    free = [at for at in range(len(calls)) if at not in placed]
    placed.update(zip(free, left, strict=False))

    for at, call in enumerate(calls if placed else ()):
        yield _answering(call, placed.get(at, {"role": "tool", "content": NO_RESULT}))
    for result in late:
        call = known[result["tool_call_id"]]
        label = (
            f"The result of {call['function']['name']}({as_json(call['function']['arguments'])})"
        )
        yield _answering(call, result | {"content": f"{label}:\n{result['content']}"})
    yield from left[len(free) :]  # their calls were cut from the history


def _refuse_guess(results: Sequence[Turn], calls: Sequence[Turn]) -> None:
    """Where both sides have ids and they do not match, order is no evidence."""
    if len(calls) > 1 and not calls[0]["id"].startswith(SPARE_ID):
        for result in results:
            if given := result.get("tool_call_id"):
                raise ForetellError(f"no call has the id {given[:60]!r}, which a result answers")


def _answering(call: Turn, result: Turn) -> Turn:
    return result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
