"""Positions and attention masks for a tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foretell.core.sampling import Ids

_FULL, _SLIDING = "full_attention", "sliding_attention"

Masks = torch.Tensor | dict[str, torch.Tensor]


def windows_of(config: Any) -> dict[str, int]:
    """The window of each kind of layer, 0 for all. Empty if a tree's mask cannot express one."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = set(getattr(config, "layer_types", None) or [_SLIDING if window else _FULL])
    local_by_slot = "local" in getattr(config, "attention_layers", ())
    if local_by_slot or not kinds <= {_FULL, _SLIDING}:
        return {}
    return {kind: window if kind == _SLIDING else 0 for kind in sorted(kinds)}


def ancestry(parents: Sequence[int]) -> NDArray[np.bool_]:
    """[node, node]: whether the second is the first or lies above it."""
    sees = np.eye(len(parents), dtype=np.bool_)
    for node, parent in enumerate(parents):
        if parent >= 0:
            sees[node] |= sees[parent]
    return sees


def lay_out(
    length: int, parents: Sequence[int], count: int, windows: dict[str, int], slots: int
) -> tuple[Ids, NDArray[np.bool_]]:
    """For the last `count` pending nodes after `length` tokens: their positions, and which of the
    slots they see, as [kind of layer, node, slot]."""
    sees = ancestry(parents)
    positions = np.concatenate([np.arange(length), length - 1 + sees.sum(-1)])
    visible = np.zeros((len(windows), count, slots), np.bool_)
    visible[..., :length] = True
    visible[..., length : len(positions)] = sees[-count:]
    for own, window in zip(visible, windows.values(), strict=True):
        if window:
            own[:, : len(positions)] &= positions > positions[-count:, None] - window
    return positions[-count:], visible


def as_masks(visible: torch.Tensor, windows: dict[str, int], dtype: torch.dtype) -> Masks:
    masks = (~visible).to(dtype)[:, None, None] * torch.finfo(dtype).min
    return {kind: masks[i] for i, kind in enumerate(windows)} if len(windows) > 1 else masks[0]
