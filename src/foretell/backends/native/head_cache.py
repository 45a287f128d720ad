"""What a trained head holds of one sequence: the target's hidden states, and its own KV cache."""

import weakref
from collections.abc import Callable, Sequence

from foretell.backends.native import _core
from foretell.core.protocols import Cache, Logits
from foretell.core.sampling import Floats


class NativeHeadCache:
    """States are kept after they are read, since a prefix hit may end at any of them.

    A head that attends to the target's cache has no `keys`, and needs only the last state.
    """

    def __init__(
        self,
        keys: _core.Cache | None,
        to_states: Callable[[Logits, Sequence[int]], Floats],
        state_bytes: int,
        ledger: dict[int, int],
    ) -> None:
        self.first = 0
        self._keys = keys
        self._target: Cache | None = None
        self._to_states = to_states
        self._state_bytes = state_bytes
        self._states: list[Floats] = []
        self._depths: list[int] = []  # of the pending nodes, from 0
        self._guessed: dict[int, Floats] = {}  # the head's own state after a pending node
        self._grounded = 0  # pending nodes of a lesser depth were run on the target's states
        self._ledger = ledger
        weakref.finalize(self, ledger.pop, id(self), None)

    @property
    def length(self) -> int:
        return self.first + len(self._states)

    @property
    def unread(self) -> int:
        return len(self._states) - self._read

    @property
    def nbytes(self) -> int:
        return len(self._states) * self._state_bytes + (self._keys.nbytes if self._keys else 0)

    @property
    def attended(self) -> Cache | None:
        return self._keys or self._target

    def growth(self, length: int) -> int:
        """`length` counts from the first state."""
        if not self._keys:
            return 0
        return self._keys.growth(length) + max(0, length - len(self._states)) * self._state_bytes

    def add(self, target: Cache, logits: Logits, nodes: Sequence[int]) -> None:
        start = target.length
        if not self._keys:
            self._target, start, nodes = target, start + len(nodes) - 1, nodes[-1:]
        if start > self.length or not self._keys:  # states were missed, so it starts anew here
            self.restart(0)
            self.first = start
        if fresh := nodes[self.length - start :]:
            self._states += list(self._to_states(logits, fresh))
            self._count_bytes()

    def restart(self, count: int) -> None:
        dropped = max(0, len(self._states) - count)
        self.first += dropped
        del self._states[:dropped]
        self._cut(0)

    def inputs(self, parents: Sequence[int]) -> list[Floats]:
        """The state that each new node reads."""
        self._grounded = self.unread
        return [
            self._states[self._read + depth] if depth < self.unread else self._guessed[parent]
            for depth, parent in zip(self._with(parents)[len(self._depths) :], parents, strict=True)
        ]

    def add_pending(self, parents: Sequence[int], states: Floats) -> None:
        """`states` are the head's own, after the last of these nodes."""
        self._depths = self._with(parents)
        self._guessed.update(enumerate(states, len(self._depths) - len(states)))

    def keep(self, path: Sequence[int]) -> None:
        """Nodes that were run on the head's own states will be run again, on the target's."""
        if self._keys:
            self._keys.keep(path[: self._grounded])
        self._cut(self._read)

    def reusable(self, length: int) -> int:
        if not self._keys or length <= self.first:
            return 0
        read = min(self._read, length - self.first - 1)
        return length if self._keys.reusable(read) == read else 0

    def checkpoint(self) -> None:
        """Every state is kept."""

    def pin(self, lengths: Sequence[int]) -> None:
        pass

    def truncate(self, length: int) -> None:
        """The last state becomes unread, since another token may follow it."""
        self.first, self._target = min(self.first, length), None
        del self._states[length - self.first :]
        self._cut(max(0, min(self._read, len(self._states) - 1)))

    def fork(self, length: int) -> "NativeHeadCache":
        assert self._keys
        keys = self._keys.fork(min(self._read, length - self.first - 1))
        copy = NativeHeadCache(keys, self._to_states, self._state_bytes, self._ledger)
        copy.first, copy._states = self.first, self._states[: length - self.first]
        copy._count_bytes()
        return copy

    @property
    def _read(self) -> int:
        return self._keys.length if self._keys else 0

    def _with(self, parents: Sequence[int]) -> list[int]:
        depths = list(self._depths)
        for parent in parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        return depths

    def _cut(self, read: int) -> None:
        if self._keys:
            self._keys.truncate(self._keys.reusable(read))
        self._depths, self._guessed = [], {}
        self._count_bytes()

    def _count_bytes(self) -> None:
        self._ledger[id(self)] = len(self._states) * self._state_bytes
