"""A description's weights, packed for the engine."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import Description, Linear, Norm, Part, Table, Vector
from foretell.architectures.source import WeightSource
from foretell.backends.native import _core
from foretell.backends.native.codebooks import codebook_of
from foretell.backends.native.formats import FLOATS, GGML_TYPES, Formats
from foretell.checkpoints.adapter import NO_CHANGES, Changes
from foretell.checkpoints.gguf.file import Blocks, floats_of
from foretell.checkpoints.tensors import check_finite
from foretell.core.background import beside_passes, loading
from foretell.core.errors import explained
from foretell.core.sampling import Floats

_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_LEAST_TIMED_WEIGHTS = 48 << 20  # fewer would be read from the processor's cache


def pack(processor: _core.Processor, weights: NDArray[Any] | Blocks, format: str) -> _core.Matrix:
    if isinstance(weights, Blocks):
        if weights.type == format:
            (codebook, scale), data = codebook_of(format), np.ascontiguousarray(weights.data)
            kind = GGML_TYPES[format]
            return _core.Matrix(processor, data, kind, scale * weights.scale, codebook)
        weights = weights.floats()
    source = _core.Format[_FORMATS[weights.dtype.name]]
    raw = np.ascontiguousarray(weights).view(np.uint8)
    return _core.Matrix(processor, raw, source, _core.Format[format])


def compact_pays(processor: _core.Processor, weights: NDArray[Any] | Blocks) -> bool:
    """Whether bf16 is faster in its 12-bit form, which gives the same bits from less memory.

    Unpacking it competes with the arithmetic, so both forms are timed for one row and for a tree.
    """
    if (asked := os.environ.get("FORETELL_COMPACT")) or not processor.compacts:
        return asked != "0"
    if isinstance(weights, Blocks) or weights.size < _LEAST_TIMED_WEIGHTS:
        return True
    sample = weights[: 2 * _LEAST_TIMED_WEIGHTS // weights.shape[1]]
    matrices = [pack(processor, sample, format) for format in ("compact", "bf16")]
    projections = [_core.Projection([_core.Linear(each, [], None)]) for each in matrices]
    seconds = np.zeros((3, 2, 2))  # [repeat, rows, form]
    for repeat, rows, form in np.ndindex(seconds.shape):
        inputs, start = np.ones(((1, 8)[rows], sample.shape[1]), np.float32), time.perf_counter()
        projections[form].apply(processor, inputs)
        seconds[repeat, rows, form] = time.perf_counter() - start
    compact, ordinary = seconds.min(0).sum(0)
    return bool(compact <= ordinary)


def shared_table(description: Description, source: WeightSource, formats: Formats) -> Table | None:
    """Tied embeddings need no copy if the packed head holds the values that they are to have."""
    if not source.tied:
        return None
    own, head = formats[description.embeddings], formats[description.head]
    is_same = head in (own, "q6k") or (head == "f32" and own in FLOATS)
    return description.embeddings if is_same else None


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
        formats: Formats,
        changes: Changes = NO_CHANGES,
        cache: str | None = None,
    ) -> None:
        self.name = name
        self.description = description
        # Beside running passes, the shared threads would pack only one matrix for each pass.
        is_alone = not beside_passes.get()
        self.processor = processor if is_alone else _core.Processor(processor.instruction_set, 1)
        held = {formats[part] for part in parts if isinstance(part, Linear) and not part.precise}
        self.cache_format = cache or ("f32" if held <= {"f32"} else "f16")
        self.formats = formats
        self._compact: bool | None = None  # whether bf16 is held in 12 bits, once that is known
        self.matrices: dict[Linear, _core.Matrix] = {}
        self.vectors: dict[Norm | Vector, Floats] = {}
        self.biases: dict[Linear | Norm, Floats] = {}
        self._tables: dict[str, NDArray[Any] | _core.Matrix] = {}
        for part in loading(name, parts):
            with explained(f"cannot load {part.name} of {name}"):
                self._load(part, source, changes)
        self.processor = processor

    @property
    def bits(self) -> float:
        """For each weight of its matrices."""
        count = sum(part.outputs * part.inputs for part in self.matrices)
        return 8 * sum(matrix.nbytes for matrix in self.matrices.values()) / count

    def look_up(self, table: Table, rows: Sequence[int]) -> Floats:
        """[row, width], scaled."""
        held = self._tables[table.name]
        values: Floats = (
            held.unpack(self.processor, rows)
            if isinstance(held, _core.Matrix)
            else held[rows].astype(np.float32)
        )
        return values if table.scale == 1 else values * np.float32(table.scale)

    def normalize(self, norm: Norm | None, rows: Floats) -> Floats:
        """For an RMSNorm that lies outside the decoder."""
        if norm is None:
            return rows
        squares = np.square(rows).mean(-1, keepdims=True)
        normed: Floats = rows / np.sqrt(squares + norm.epsilon) * self.vectors[norm]
        return normed

    def _load(self, part: Part, source: WeightSource, changes: Changes) -> None:
        if isinstance(part, Table):
            self._load_table(part, source, changes)
        elif isinstance(part, Linear):
            weights = self._matrix(part, source, changes)
            if term := changes.terms.get(part.name):
                weights = floats_of(weights) + term.up @ term.down
            self.matrices[part] = self._pack(weights, self._format(part, changes))
            if part.bias:
                self.biases[part] = source.bias(part)
        else:
            self.vectors[part] = source.weights(part)
            if isinstance(part, Norm) and part.centered:
                self.biases[part] = source.bias(part)

    def _pack(self, weights: NDArray[Any] | Blocks, format: str) -> _core.Matrix:
        """The first matrix, which is the output layer, settles how all hold bf16."""
        if format == "bf16" and self._compact is None:
            self._compact = compact_pays(self.processor, weights)
        is_compact = format == "bf16" and self._compact
        return pack(self.processor, weights, "compact" if is_compact else format)

    def _load_table(self, table: Table, source: WeightSource, changes: Changes) -> None:
        head = self.description.head
        shared = shared_table(self.description, source, self.formats) == table
        changed = head.name in changes.terms or head.name in changes.weights
        if shared and self.matrices[head].unpacks and not changed:
            self._tables[table.name] = self.matrices[head]
            return
        weights, format = self._matrix(table, source, changes), self._format(table, changes)
        if isinstance(weights, Blocks) or format not in FLOATS:
            self._tables[table.name] = pack(self.processor, weights, format)
            return
        if not source.tied or table != self.description.embeddings:  # or the head has been checked
            check_finite(weights, f"{table.name} of {self.name}")
        self._tables[table.name] = weights.copy()

    def _matrix(
        self, part: Linear | Table, source: WeightSource, changes: Changes
    ) -> NDArray[Any] | Blocks:
        replaced = changes.weights.get(part.name)
        return source.matrix(part) if replaced is None else replaced

    def _format(self, part: Linear | Table, changes: Changes) -> str:
        """Floats that an adapter brings cannot be put in a file's own type."""
        format = self.formats[part]
        return "bf16" if part.name in changes.weights and format.isupper() else format
