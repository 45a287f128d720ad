"""Positions and attention masks for a tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foretell.core.sampling import Ids

_FULL, _SLIDING = "full_attention", "sliding_attention"

Masks = torch.Tensor | dict[str, torch.Tensor]


def windows_of(config: Any) -> dict[str, int] | None:
    """The window of each kind of layer, 0 for all; None if a tree's mask cannot express one."""
    window = getattr(config, "sliding_window", None) or 0
    kinds = set(getattr(config, "layer_types", None) or [_SLIDING if window else _FULL])
    local_by_slot = "local" in getattr(config, "attention_layers", ())
    if local_by_slot or not kinds <= {_FULL, _SLIDING}:
        return None
    return {kind: window if kind == _SLIDING else 0 for kind in kinds}


def ancestry(parents: Sequence[int]) -> NDArray[np.bool_]:
    """[node, node]: whether the second is the first or lies above it."""
    sees = np.eye(len(parents), dtype=np.bool_)
    for node, parent in enumerate(parents):
        if parent >= 0:
            sees[node] |= sees[parent]
    return sees


def tree_inputs(
    length: int,
    parents: Sequence[int],
    count: int,
    windows: dict[str, int],
    like: torch.Tensor,
    slots: int = 0,
) -> tuple[torch.Tensor, Masks]:
    """For the last `count` pending nodes after `length` tokens, over at least `slots` slots."""
    sees = ancestry(parents)
    pending: Ids = length - 1 + sees.sum(-1)
    positions = torch.as_tensor(pending).to(like.device)
    spare = max(0, slots - length - len(parents))
    visible = torch.as_tensor(sees[-count:]).to(like.device)
    visible = torch.nn.functional.pad(visible, (length, 0), value=True)
    slot_positions = torch.cat([torch.arange(length, device=like.device), positions])
    masks = {}
    for kind, window in windows.items():
        near = visible & (slot_positions > positions[-count:, None] - window) if window else visible
        hidden = ~torch.nn.functional.pad(near, (0, spare))
        masks[kind] = (hidden.to(like.dtype) * torch.finfo(like.dtype).min)[None, None]
    return positions[None, -count:], masks if len(masks) > 1 else masks.popitem()[1]
