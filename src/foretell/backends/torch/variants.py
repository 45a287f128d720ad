"""Copies of a module tree that share its weights, so that the original is never edited."""

import copy
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.pytorch_utils import Conv1D

from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.checkpoints.adapter import Adapter, LowRank
from foretell.core.errors import ForetellError


def variant(module: Any, name: str, layers: LayerChoice, adapter: Adapter | None) -> Any:
    weights = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    clone = copy.deepcopy(module, weights).eval()
    if adapter:
        _adapt(clone, name, adapter)
    if layers != ALL_LAYERS:
        _keep_layers(clone, name, layers)
    return clone


def _adapt(module: Any, name: str, adapter: Adapter) -> None:
    linears = {
        path: (part.nf, part.nx)
        if isinstance(part, Conv1D)
        else (part.out_features, part.in_features)
        for path, part in module.named_modules()
        if isinstance(part, Conv1D) or hasattr(part, "out_features")
    }
    changes = adapter.fit(name, linears)
    for path, weights in changes.weights.items():
        _replace_weights(module, module.get_submodule(path), weights)
    for path, term in changes.terms.items():
        linear = module.get_submodule(path)
        linear.register_forward_hook(_low_rank_hook(term, next(linear.parameters()).device))


def _replace_weights(module: Any, linear: Any, weights: NDArray[Any]) -> None:
    """Wherever they are tied, too, as happens in PEFT."""
    old = linear.weight
    new = torch.nn.Parameter(torch.from_numpy(weights.astype(np.float32)).to(old), False)
    for part in module.modules():
        if getattr(part, "weight", None) is old:
            part.weight = new


def _low_rank_hook(term: LowRank, device: torch.device) -> Callable[..., torch.Tensor]:
    down, up = (torch.tensor(factor.T, device=device) for factor in term)

    def add(_: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
        return (outputs + (inputs[0].to(down) @ down @ up).to(outputs.device)).to(outputs.dtype)

    return add


def _keep_layers(module: Any, name: str, layers: LayerChoice) -> None:
    config = module.config.get_text_config()
    count = config.num_hidden_layers
    kept = layers.among(count)
    lists = (
        part for part in module.get_decoder().modules() if isinstance(part, torch.nn.ModuleList)
    )
    stack = next((part for part in lists if len(part) == count), None)
    entangled = ("num_kv_shared_layers", "hidden_size_per_layer_input")
    if stack is None or any(getattr(config, field, False) for field in entangled):
        raise ForetellError(f"{name} has no plain stack of layers, so none can be skipped")
    for index in reversed(range(count)):
        if index not in kept:
            del stack[index]
    for index, layer in enumerate(stack):
        for part in layer.modules():
            if hasattr(part, "layer_idx"):
                part.layer_idx = index  # type: ignore[assignment]
    if layer_types := getattr(config, "layer_types", None):
        with suppress(AttributeError):  # some configs derive them from the number of layers
            config.layer_types = [layer_types[index] for index in kept]
    config.num_hidden_layers = len(kept)
