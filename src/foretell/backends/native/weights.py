"""A description's weights, packed for the engine."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from foretell.backends.native import _core
from foretell.backends.native.description import Description, Linear, Norm, Part, Scalar, Table
from foretell.backends.native.source import WeightSource
from foretell.checkpoints.adapter import NO_CHANGES, Changes
from foretell.checkpoints.tensors import check_finite
from foretell.core.errors import explained
from foretell.core.sampling import Floats

_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.5, "int4": 4.5}
_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def pack(processor: _core.Processor, weights: NDArray[Any], format: str) -> _core.Matrix:
    if format == "bf16" and os.environ.get("FORETELL_COMPACT") != "0":
        format = "compact"  # the same bits in less memory, where the instruction set has it
    source = _core.Format[_FORMATS[weights.dtype.name]]
    raw = np.ascontiguousarray(weights).view(np.uint8)
    return _core.Matrix(processor, raw, source, _core.Format[format])


def memory_needed(parts: Sequence[Part], format: str, stored: str) -> int:
    """Bytes, at most. Embeddings stay in the format in which they are stored."""
    packed = sum(part.outputs * part.inputs for part in parts if isinstance(part, Linear))
    tables = sum(part.rows * part.width for part in parts if isinstance(part, Table))
    return int(packed * _BITS[format] + tables * _BITS[stored]) // 8


def stored_format(source: WeightSource, parts: Sequence[Part]) -> str:
    """A format that holds every matrix exactly."""
    formats = {source.format_of(part) for part in parts if isinstance(part, Linear)}
    return formats.pop() if len(formats) == 1 else "f32"


class Weights:
    """Immutable once loaded, so a target and its "self" drafts share one.

    Only `parts` are read. The low-rank terms of `changes` are added before packing, which costs
    nothing in a pass but rounds them with the weights.
    """

    def __init__(
        self,
        name: str,
        description: Description,
        source: WeightSource,
        parts: Sequence[Part],
        processor: _core.Processor,
        format: str,
        changes: Changes = NO_CHANGES,
    ) -> None:
        self.name = name
        self.description = description
        self.processor = processor
        self.format = format
        self.matrices: dict[Linear, _core.Matrix] = {}
        self.vectors: dict[Norm | Scalar, Floats] = {}
        self.biases: dict[Linear | Norm, Floats] = {}
        self._tables: dict[Table, NDArray[Any]] = {}
        for part in tqdm(parts, f"Loading {name}", leave=False, disable=None):
            with explained(f"cannot load {part.name} of {name}"):
                self._load(part, source, changes)

    def look_up(self, table: Table, rows: Sequence[int]) -> Floats:
        """[row, width], scaled."""
        values: Floats
        if table in self._tables:
            values = self._tables[table][rows].astype(np.float32)
        else:
            values = self.matrices[self.description.head].unpack(self.processor, rows)
        return values if table.scale == 1 else values * np.float32(table.scale)

    def _load(self, part: Part, source: WeightSource, changes: Changes) -> None:
        if isinstance(part, Table):
            self._load_table(part, source, changes)
        elif isinstance(part, Linear):
            weights = self._matrix(part, source, changes)
            if term := changes.terms.get(part.name):
                weights = weights.astype(np.float32) + term.up @ term.down
            self.matrices[part] = pack(self.processor, weights, self.format)
            if part.bias:
                self.biases[part] = source.bias(part)
        else:
            self.vectors[part] = source.weights(part)
            if isinstance(part, Norm) and part.centered:
                self.biases[part] = source.bias(part)

    def _load_table(self, table: Table, source: WeightSource, changes: Changes) -> None:
        """Tied embeddings need no copy if the packed head still holds their exact values."""
        head = self.description.head
        tied = source.tied and table == self.description.embeddings
        weights = self._matrix(head if tied else table, source, changes)
        exact = self.format in ("f32", _FORMATS[weights.dtype.name])
        if tied and exact and self.matrices[head].unpacks and head.name not in changes.terms:
            return
        if not tied:  # or the head has been checked
            check_finite(weights, f"{table.name} of {self.name}")
        self._tables[table] = weights.copy()

    def _matrix(self, part: Linear | Table, source: WeightSource, changes: Changes) -> NDArray[Any]:
        replaced = changes.weights.get(part.name)
        return source.matrix(part) if replaced is None else replaced
