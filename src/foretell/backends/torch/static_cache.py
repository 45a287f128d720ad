"""Keys and values at the fixed addresses that a compiled graph needs, for one cache at a time."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from foretell.backends.torch.cache import TorchCache
from foretell.backends.torch.graphs import Graph

_MOVES = 16  # slots that one launch moves


class StaticCache:
    """It holds one sequence at a time. Loading another copies the last out and the new one in."""

    def __init__(self, like: TorchCache, slots: int) -> None:
        self.slots = slots
        # One slot more, for moves that are only padding.
        self.layers = [
            [each.new_zeros(*each.shape[:2], slots + 1, each.shape[-1]) for each in pair]
            for pair in like.buffers
        ]
        self._loaded: Callable[[], TorchCache | None] = lambda: None
        idle = torch.full((2, _MOVES), slots, device=self.layers[0][0].device)
        self._mover = Graph(self._move_slots, [idle])

    def load(self, cache: TorchCache) -> None:
        if self._loaded() is not cache:
            self.unload()
            cache.borrow(self.layers, self._move)
            self._loaded = weakref.ref(cache)

    def unload(self) -> None:
        if cache := self._loaded():
            cache.give_back()
        self._loaded = lambda: None

    def _move(self, sources: Sequence[int], first: int) -> None:
        moves = np.array([sources, range(first, first + len(sources))])
        moves = np.pad(moves, [(0, 0), (0, -len(sources) % _MOVES)], constant_values=self.slots)
        for start in range(0, len(sources), _MOVES):
            self._mover(moves[:, start : start + _MOVES])

    def _move_slots(self, moves: torch.Tensor) -> None:
        for pair in self.layers:
            for buffer in pair:
                buffer.index_copy_(2, moves[1], buffer.index_select(2, moves[0]))


class StaticCacheView(transformers.Cache):
    """What one pass sees of it: the rows go to `slots`, and attend to the first `span`."""

    def __init__(self, static: StaticCache, slots: torch.Tensor, span: int) -> None:
        super().__init__(layers=[])
        self._buffers, self._slots, self._span = static.layers, slots, span

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._buffers[layer_idx]
        keys.index_copy_(2, self._slots, key_states)
        values.index_copy_(2, self._slots, value_states)
        return keys[:, :, : self._span], values[:, :, : self._span]
