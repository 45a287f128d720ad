"""A checkpoint's tensors, packed for the engine."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from foretell.backends.machine import check_memory
from foretell.backends.native import _core
from foretell.backends.native.architecture import EMBEDDINGS, FUSED, HEAD, Architecture, in_layer
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.core.errors import UnsupportedModelError

_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.5, "int4": 4.5}
_SOURCES = {"float32": _core.Format.f32, "float16": _core.Format.f16, "bfloat16": _core.Format.bf16}
FINAL_NORM = "model.norm"

Modules = tuple[str, ...]  # the modules that one matrix is made of


def pack(processor: _core.Processor, parts: Sequence[NDArray[Any]], format: str) -> _core.Matrix:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    if format == "bf16" and os.environ.get("FORETELL_COMPACT") != "0":
        format = "compact"  # the same bits in less memory, where the instruction set has it
    raw = [np.ascontiguousarray(part).view(np.uint8) for part in parts]
    return _core.Matrix(processor, raw, _SOURCES[parts[0].dtype.name], _core.Format[format])


def modules_of(layer: int, role: str) -> Modules:
    return tuple(in_layer(layer, module) for module in FUSED[role])


class Weights:
    """Immutable once loaded, so a target and its "self" drafts share one.

    `format` is None to keep what is stored. Only `layers` are read. `merged` is added to the
    weights before they are packed, which costs nothing in a pass but rounds the adapter with them.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        processor: _core.Processor,
        format: str | None,
        layers: Sequence[int],
        merged: Adapter | None = None,
    ) -> None:
        self.name = checkpoint.name
        self.architecture = architecture
        self.processor = processor
        self._tensors = checkpoint.tensors
        self._terms = merged.terms if merged else {}

        fused = [(HEAD,), *(modules_of(layer, role) for layer in layers for role in FUSED)]
        matrices = {module: self._stored_as(module) for modules in fused for module in modules}
        linear_shapes = architecture.linear_shapes()
        vector_shapes = self._vector_shapes(layers)
        shapes = {name: linear_shapes[module] for module, name in matrices.items()}
        for name, shape in {EMBEDDINGS: linear_shapes[HEAD], **shapes, **vector_shapes}.items():
            self._require(name, shape)

        stored = {self._tensors.dtypes[name].lower() for name in shapes}
        self.format = format or (stored.pop() if len(stored) == 1 else "f32")
        packed_bits = sum(map(math.prod, shapes.values())) * _BITS[self.format]
        table_bits = (
            math.prod(linear_shapes[HEAD]) * _BITS[self._tensors.dtypes[EMBEDDINGS].lower()]
        )
        check_memory(self.name, int(packed_bits + table_bits) // 8)

        self.embeddings = self._tensors.read(EMBEDDINGS).copy()
        self.vectors = {name: self._tensors.read(name).astype(np.float32) for name in vector_shapes}
        progress = tqdm(fused, f"Loading {self.name}", leave=False, disable=None)
        self.matrices: dict[Modules, _core.Matrix] = {
            modules: pack(processor, list(map(self._read, modules)), self.format)
            for modules in progress
        }

    def _stored_as(self, module: str) -> str:
        own = f"{module}.weight"
        tied = module == HEAD and self.architecture.tied and own not in self._tensors.shapes
        return EMBEDDINGS if tied else own

    def _vector_shapes(self, layers: Sequence[int]) -> dict[str, tuple[int]]:
        architecture = self.architecture
        norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], architecture.hidden)
        if architecture.qk_norm:
            norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], architecture.head_dim)
        linear_shapes = architecture.linear_shapes()
        shapes = {f"{FINAL_NORM}.weight": (architecture.hidden,)}
        for layer in layers:
            for norm, size in norms.items():
                shapes[f"{in_layer(layer, norm)}.weight"] = (size,)
            for role in architecture.biased:
                for module in modules_of(layer, role):
                    shapes[f"{module}.bias"] = (linear_shapes[module][0],)
        return shapes

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        self._tensors.require(name, shape)
        if (dtype := self._tensors.dtypes[name]) not in ("F32", "F16", "BF16"):
            raise UnsupportedModelError(
                f"the native back end does not read {dtype}, in which {self.name} stores {name}"
            )

    def _read(self, module: str) -> NDArray[Any]:
        name = self._stored_as(module)
        weights = self.embeddings if name == EMBEDDINGS else self._tensors.read(name)
        if term := self._terms.get(module):
            return weights.astype(np.float32) + term.up @ term.down
        return weights
