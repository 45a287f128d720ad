"""Finds out what a model can do by trying it: configs do not say reliably."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from foretell.backends.torch.logits import TorchLogits
from foretell.core.errors import ForetellError
from foretell.core.protocols import Cache, Step
from foretell.core.tree import Tree

_PREFIX, _TEXT, _DECOYS = (5, 6), (7, 8), (9, 10, 11, 12, 13, 14)


class _Runner(Protocol):
    def new_cache(self) -> Cache: ...

    def forward(self, steps: Sequence[Step]) -> Sequence[TorchLogits]: ...


def started(model: _Runner) -> Cache:
    cache = model.new_cache()
    model.forward([Step(cache, Tree.chain(_PREFIX), 0)])
    cache.keep(range(len(_PREFIX)))
    return cache


def _last_logits(model: _Runner, cache: Cache, tree: Tree) -> torch.Tensor:
    logits = model.forward([Step(cache, tree, 1)])[0].values[0]
    cache.truncate(cache.length)
    return logits - logits.mean()


def _close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return bool((first - second).norm() <= tolerance * first.norm())


def agree(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Up to the rounding of a pass in `dtype`."""
    return _close(first, second, max(1e-4, 8 * torch.finfo(dtype).eps))


def holds_only_keys(config: Any) -> bool:
    """As far as its config tells."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}  # the last has none


def first_logits(model: _Runner, name: str) -> torch.Tensor:
    logits = _last_logits(model, model.new_cache(), Tree.chain(_PREFIX + _TEXT))
    if not logits.isfinite().all():
        raise ForetellError(f"the logits of {name} are not numbers; its weights may be damaged")
    return logits


def rolls_back(model: _Runner) -> bool:
    """Whether a wrong guess leaves no trace."""
    cache = started(model)
    before, _, after = (
        _last_logits(model, cache, Tree.chain(tokens)) for tokens in (_TEXT, _DECOYS, _TEXT)
    )
    return bool(cache.nbytes) and _close(before, after, 0.01)


def continues(model: _Runner, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether several tokens after a cached state give the `first_logits`."""
    return agree(expected, _last_logits(model, started(model), Tree.chain(_TEXT)), dtype)


def runs_trees(model: _Runner, dtype: torch.dtype) -> bool:
    """Whether a branch that lies behind others in the cache gives what it gives alone."""
    cache, decoys = started(model), len(_DECOYS)
    tree = Tree(_DECOYS + _TEXT, (*range(-1, decoys - 1), -1, decoys))
    alone, behind = (_last_logits(model, cache, each) for each in (Tree.chain(_TEXT), tree))
    return agree(alone, behind, dtype)
