"""Keys and values written by slot, so that rolling back copies no prefix."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

_GROWTH = 256  # slots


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
            spare = (0, 0, 0, end - start + max(_GROWTH, end // 4))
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


class TorchCache:
    def __init__(self) -> None:
        self.length = 0
        self.parents: list[int] = []  # of the pending nodes
        self.inner = transformers.Cache(layer_class_to_replicate=_Layer)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for layer in self._layers() for buffer in layer.buffers)

    @torch.inference_mode()
    def keep(self, path: Sequence[int]) -> None:
        check_path(self.parents, path)
        in_place = sum(node == index for index, node in enumerate(path))
        end = self.length + len(path)
        if in_place < len(path):
            slots = torch.tensor(path[in_place:]) + self.length
            for layer in self._layers():
                slots = slots.to(layer.buffers[0].device)
                for buffer in layer.buffers:
                    buffer[..., self.length + in_place : end, :] = buffer.index_select(-2, slots)
        self.truncate(end)

    def truncate(self, length: int) -> None:
        self.length, self.parents = length, []
        for layer in self._layers():
            layer.expose(length)

    @torch.inference_mode()
    def fork(self, length: int) -> "TorchCache":
        copy = TorchCache()
        for index, layer in enumerate(self.inner.layers):
            if isinstance(layer, _Layer) and layer.buffers:
                keys, values = (buffer[..., :length, :] for buffer in layer.buffers)
                copy.inner.update(keys, values, index)
        copy.length = length
        return copy

    def _layers(self) -> list[_Layer]:
        return [layer for layer in self.inner.layers if isinstance(layer, _Layer) and layer.buffers]
