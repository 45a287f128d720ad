"""What a block head holds of one sequence: keys and values, made from the target's states."""

from collections.abc import Callable, Sequence

import numpy as np

from foretell.backends.native import _core
from foretell.core.protocols import Cache, Logits
from foretell.core.sampling import Floats

_MOST_WAITING = 32  # states that become keys together, so that an idle head costs next to nothing


class NativeBlockCache:
    """A token's keys depend on no later token, and blocks leave none behind."""

    def __init__(
        self, keys: _core.Cache, taps: Sequence[int], write: Callable[[_core.Cache, Floats], None]
    ) -> None:
        self.first = 0
        self._keys = keys
        self._taps = taps
        self._write = write
        self._waiting: list[Floats] = []

    @property
    def length(self) -> int:
        return self.first + self._keys.length + len(self._waiting)

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes

    def write_keys(self) -> _core.Cache:
        if self._waiting:
            self._write(self._keys, np.array(self._waiting))
            self._waiting = []
        return self._keys

    def growth(self, length: int) -> int:
        """`length` counts from the first state."""
        return self._keys.growth(length)

    def add(self, target: Cache, logits: Logits, nodes: Sequence[int]) -> None:
        if target.length > self.length:  # states were missed, so it starts anew here
            self.restart(target.length)
        fresh = nodes[self.length - target.length :]
        self._waiting += list(np.hstack([logits.hidden[tap][fresh] for tap in self._taps]))
        if len(self._waiting) >= _MOST_WAITING:
            self.write_keys()

    def restart(self, position: int) -> None:
        self.first, self._waiting = position, []
        self._keys.truncate(0)

    def keep(self, path: Sequence[int]) -> None:
        """No node is ever pending."""

    def reusable(self, length: int) -> int:
        held = self.write_keys().reusable(length - self.first) if length > self.first else 0
        return held and self.first + held

    def checkpoint(self) -> None:
        self.write_keys().checkpoint()

    def pin(self, lengths: Sequence[int]) -> None:
        pass

    def truncate(self, length: int) -> None:
        self.first = min(self.first, length)
        self.write_keys().truncate(length - self.first)

    def fork(self, length: int) -> "NativeBlockCache":
        keys = self.write_keys().fork(length - self.first)
        copy = NativeBlockCache(keys, self._taps, self._write)
        copy.first = self.first
        return copy
