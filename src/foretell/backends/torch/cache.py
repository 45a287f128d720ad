"""Keys and values written by slot, so that rolling back copies no prefix."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

_GROWTH = 256  # slots

Buffers = Sequence[Sequence[torch.Tensor]]  # [layer][keys or values]
Move = Callable[[Sequence[int], int], None]  # moves these slots to a run that starts at that one


def _capacity(slots: int) -> int:
    return slots + max(_GROWTH, slots // 4)


class _Layer(DynamicLayer):
    """`keys` and `values` are views of buffers with room to spare. Sliding layers keep all too."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[torch.Tensor] = []  # keys and values: [1, heads, slots, dim]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self.buffers:
            self.lazy_initialization(key_states, value_states)
            self.buffers = [key_states[..., :0, :], value_states[..., :0, :]]
        if end > self.buffers[0].shape[-2]:
            spare = (0, 0, 0, _capacity(end) - start)
            self.buffers = [torch.nn.functional.pad(b[..., :start, :], spare) for b in self.buffers]
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[..., start:end, :] = states
        return self.expose(end)

    def expose(self, slots: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (buffer[..., :slots, :] for buffer in self.buffers)
        return self.keys, self.values


def check_path(parents: Sequence[int], path: Sequence[int]) -> None:
    if [parents[node] for node in path] != [-1, *path][:-1]:
        raise ValueError("the nodes to keep are not a path from a root")


class Usage:
    """The memory of one model's caches."""

    def __init__(self) -> None:
        self.slot_bytes = 0  # known after the first pass
        self.by_cache: dict[int, int] = {}  # by each one's id


class TorchCache:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        weakref.finalize(self, usage.by_cache.pop, id(self), None)
        self.length = 0
        self.parents: list[int] = []  # of the pending nodes
        self._inner = transformers.Cache(layer_class_to_replicate=_Layer)
        self._lenders_move: Move | None = None

    @property
    def used(self) -> int:
        return self.length + len(self.parents)

    @property
    def buffers(self) -> Buffers:
        return [layer.buffers for layer in self._layers()]

    @property
    def nbytes(self) -> int:
        own = slice(self.used if self._lenders_move else None)
        return sum(buffer[..., own, :].nbytes for pair in self.buffers for buffer in pair)

    def growth(self, length: int) -> int:
        slots = min((pair[0].shape[-2] for pair in self.buffers), default=0)
        return (_capacity(length) - slots) * self._usage.slot_bytes if length > slots else 0

    def count_bytes(self) -> None:
        """After anything that allocates."""
        self._usage.by_cache[id(self)] = self.nbytes
        if not self._usage.slot_bytes:
            slots = (buffer[..., :1, :] for pair in self.buffers for buffer in pair)
            self._usage.slot_bytes = sum(slot.nbytes for slot in slots)

    def exposed(self) -> transformers.Cache:
        """For the next pass to add to."""
        for layer in self._layers():
            layer.expose(self.used)
        return self._inner

    def keep(self, path: Sequence[int]) -> None:
        check_path(self.parents, path)
        in_place = sum(node == index for index, node in enumerate(path))
        if sources := [self.length + node for node in path[in_place:]]:
            (self._lenders_move or self._move)(sources, self.length + in_place)
        self.truncate(self.length + len(path))

    def reusable(self, length: int) -> int:
        return length

    def checkpoint(self) -> None:
        """Nothing is ever dropped."""

    def pin(self, lengths: Sequence[int]) -> None:
        pass

    def truncate(self, length: int) -> None:
        self.length, self.parents = length, []

    def fork(self, length: int) -> "TorchCache":
        copy = TorchCache(self._usage)
        copy._fill(self.buffers, length)
        copy.length = length
        copy.count_bytes()
        return copy

    def borrow(self, buffers: Buffers, move: Move) -> None:
        """Live in another's memory until `give_back`."""
        if not self.buffers:
            self._fill(buffers, 0)
        for layer, pair in zip(self._layers(), buffers, strict=True):
            for own, lent in zip(layer.buffers, pair, strict=True):
                lent[..., : self.used, :] = own[..., : self.used, :]
            layer.buffers = list(pair)
            layer.expose(0)  # lets go of the old memory
        self._lenders_move = move

    def give_back(self) -> None:
        self._fill(self.buffers, self.used)
        self._lenders_move = None
        self.count_bytes()

    @torch.inference_mode()
    def _fill(self, buffers: Buffers, slots: int) -> None:
        self._inner = transformers.Cache(layer_class_to_replicate=_Layer)
        for index, (keys, values) in enumerate(buffers):
            self._inner.update(keys[..., :slots, :], values[..., :slots, :], index)

    @torch.inference_mode()
    def _move(self, sources: Sequence[int], first: int) -> None:
        slots = torch.tensor(sources)
        for pair in self.buffers:
            slots = slots.to(pair[0].device)
            for buffer in pair:
                buffer[..., first : first + len(sources), :] = buffer.index_select(-2, slots)

    def _layers(self) -> list[_Layer]:
        return [each for each in self._inner.layers if isinstance(each, _Layer) and each.buffers]
