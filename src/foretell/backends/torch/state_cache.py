"""The cache of a model whose state cannot be cut back: a wrong guess restores a copy of it."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer

from foretell.backends.torch.cache import Usage, check_path

# Accepted tokens that ride along in later passes, before they get a pass of their own.
_MOST_REPLAYED = 12
_MOST_CHECKPOINTS = 4

# (state or None, tokens, rows to score) -> (logits, state). It may change the state in place.
Advance = Callable[[Any, Sequence[int], int], tuple[torch.Tensor, Any]]


class _Snapshot(NamedTuple):
    """Never changed, so forks and checkpoints share it."""

    state: Any = None  # whatever the model returns as its cache
    behind: tuple[int, ...] = ()  # kept tokens that the state has not seen


def _copy(state: Any) -> Any:
    """Keys and values are shared, since transformers replaces them rather than writing to them."""
    layers = (each for each in getattr(state, "layers", ()) if isinstance(each, DynamicLayer))
    return copy.deepcopy(state, {id(t): t for each in layers for t in (each.keys, each.values)})


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
    elif type(value).__module__.startswith("transformers") and not hasattr(value, "model_type"):
        yield from _tensors(vars(value))


class StateCache:
    """Its pending nodes form a chain."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        weakref.finalize(self, usage.by_cache.pop, id(self), None)
        self.length = 0
        self._kept = _Snapshot()
        self._checkpoints: dict[int, _Snapshot] = {}  # by length
        self._pins: set[int] = set()
        self._pending: list[int] = []
        self._ahead: Any = None  # the state after the pending nodes

    @property
    def nbytes(self) -> int:
        states = [self._ahead, self._kept, self._checkpoints]
        return sum({id(tensor): tensor.nbytes for tensor in _tensors(states)}.values())

    def growth(self, length: int) -> int:
        """A pass works on a copy. Keys and values are thought to grow as they have so far."""
        held = sum(tensor.nbytes for tensor in _tensors(self._kept))
        return held + self._usage.slot_bytes * max(0, length - self.length)

    def count_bytes(self) -> None:
        self._usage.by_cache[id(self)] = self.nbytes
        layers = (
            each for each in getattr(self._ahead, "layers", ()) if isinstance(each, DynamicLayer)
        )
        held = _tensors([(each.keys, each.values) for each in layers])
        self._usage.slot_bytes = self._usage.slot_bytes or sum(
            t[..., :1, :].nbytes for t in held if t.ndim > 1
        )

    def run(self, advance: Advance, tokens: Sequence[int], scored: int) -> torch.Tensor:
        behind: Sequence[int] = ()
        if not self._pending:
            if len(self._kept.behind) > _MOST_REPLAYED:
                self._kept = _Snapshot(advance(_copy(self._kept.state), self._kept.behind, 1)[1])
            self._ahead, behind = _copy(self._kept.state), self._kept.behind
        logits, self._ahead = advance(self._ahead, [*behind, *tokens], scored)
        self._pending += tokens
        return logits

    def keep(self, path: Sequence[int]) -> None:
        check_path(range(-1, len(self._pending) - 1), path)
        if path and len(path) == len(self._pending):
            self._kept = _Snapshot(self._ahead)
        else:
            self._kept = _Snapshot(
                self._kept.state, (*self._kept.behind, *self._pending[: len(path)])
            )
        self.length += len(path)
        self.truncate(self.length)

    def reusable(self, length: int) -> int:
        return max((at for at in (self.length, *self._checkpoints) if at <= length), default=0)

    def checkpoint(self) -> None:
        """With too many, the earliest that is not pinned goes."""
        self._checkpoints[self.length] = self._kept
        if len(self._checkpoints) > _MOST_CHECKPOINTS:
            del self._checkpoints[min(self._checkpoints.keys() - self._pins, default=self.length)]

    def pin(self, lengths: Sequence[int]) -> None:
        self._pins = set(lengths)

    def truncate(self, length: int) -> None:
        if length != self.length:
            self._kept = self._checkpoints[length] if length else _Snapshot()
        self._checkpoints = {at: each for at, each in self._checkpoints.items() if 0 < at <= length}
        self.length, self._pending, self._ahead = length, [], None
        self.count_bytes()

    def fork(self, length: int) -> "StateCache":
        other = StateCache(self._usage)
        other.length, other._kept, other._checkpoints = self.length, self._kept, self._checkpoints
        other.truncate(length)
        return other
