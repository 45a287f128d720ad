"""One sequence's keys and values, and its recurrent state.

A page is one token, so keeping a path, forking and truncating only change lists of slots, and give
the GPU nothing to do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from foretell.backends.gpu.pools import Pools, Slot
from foretell.backends.gpu.sizes import MOST_ROWS

_MOST_CHECKPOINTS = 6  # each is as large as thousands of tokens' keys and values


class Node(NamedTuple):
    """A pending token."""

    parent: int
    slot: Slot
    record: Slot | None
    trunk: int  # its first so many positions are the kept tokens, and then pending ones in order
    branch: tuple[int, ...]  # the slots of the rest


@dataclass(eq=False)
class State:
    """The delta nets' state at one length. The next pass folds the log into a new slot, which
    changes no bit, so caches may share one."""

    slot: Slot | None = None  # None is zeros
    window: tuple[Slot, ...] = ()  # records of the last tokens that are folded in
    log: tuple[Slot, ...] = ()  # and of those that are not yet


class GpuCache:
    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self.slots = np.zeros(0, np.uint32)  # of the kept tokens
        self.pending: list[Node] = []
        self.state = State()
        self._checkpoints: dict[int, State] = {}
        self._pins: Sequence[int] = ()

    def __del__(self) -> None:
        self.pools.keys.release(self.slots)

    @property
    def length(self) -> int:
        return len(self.slots)

    @property
    def nbytes(self) -> int:
        states = [self.state, *self._checkpoints.values()]
        records = {record for state in states for record in (*state.window, *state.log)}
        held, pending = {state.slot for state in states if state.slot}, len(self.pending)
        return self._bytes(self.length + pending, len(records) + pending, len(held))

    def growth(self, length: int) -> int:
        """One pass's records last through the next, which holds the old state beside the new."""
        new = length - self.length - len(self.pending)
        return self._bytes(new, min(new, 2 * MOST_ROWS), 2) if new > 0 else 0

    def nodes_for(self, parents: Sequence[int]) -> list[Node]:
        """The pending nodes and new ones with these parents. It is not changed."""
        nodes, count = list(self.pending), len(parents)
        slots = self.pools.keys.take(count)
        records = self.pools.records.take(count) if self._is_recurrent else [None] * count
        for parent, slot, record in zip(parents, slots, records, strict=True):
            trunk, branch = nodes[parent][3:] if parent >= 0 else (self.length, ())
            if parent == len(nodes) - 1 and not branch:
                nodes.append(Node(parent, slot, record, trunk + 1, ()))
            else:
                nodes.append(Node(parent, slot, record, trunk, (*branch, slot.index)))
        return nodes

    def keep(self, path: Sequence[int]) -> None:
        nodes, state = [self.pending[node] for node in path], self.state
        kept = np.array([node.slot.index for node in nodes], np.uint32)
        self.slots = np.concatenate([self.slots, self.pools.keys.share(kept)])
        if records := [node.record for node in nodes if node.record]:
            self.state = State(state.slot, state.window, (*state.log, *records))
        self.pending = []

    def reusable(self, length: int) -> int:
        if length == self.length or not self._is_recurrent:
            return length
        return max((at for at in self._checkpoints if at <= length), default=0)

    def truncate(self, length: int) -> None:
        assert self.reusable(length) == length <= self.length
        if length < self.length:
            self.pools.keys.release(self.slots[length:])
            self.slots, self.state = self.slots[:length], self._checkpoints.get(length, State())
            self._checkpoints = {at: s for at, s in self._checkpoints.items() if at <= length}
        self.pending = []

    def fork(self, length: int) -> "GpuCache":
        copy = GpuCache(self.pools)
        copy.slots, copy.state = self.pools.keys.share(self.slots), self.state
        copy._checkpoints, copy._pins = dict(self._checkpoints), self._pins
        copy.truncate(length)
        return copy

    def checkpoint(self) -> None:
        """With too many, the one nearest to its predecessor goes, unless it is pinned or one of the
        last two: a chat's next turn departs near the end."""
        if self._is_recurrent and self.length:
            self._checkpoints[self.length] = self.state
        gaps = pairwise([0, *sorted(self._checkpoints)[:-2]])
        spare = [(at - before, at) for before, at in gaps if at not in self._pins]
        if spare and len(self._checkpoints) > _MOST_CHECKPOINTS:
            del self._checkpoints[min(spare)[1]]

    def pin(self, lengths: Sequence[int]) -> None:
        self._pins = tuple(lengths)

    @property
    def _is_recurrent(self) -> bool:
        return bool(self.pools.states.layers)

    def _bytes(self, *counts: int) -> int:
        return sum(n * pool.slot_bytes for n, pool in zip(counts, self.pools.all, strict=True))
