"""A description's weights, uploaded a piece at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretell.architectures import description as parts
from foretell.architectures.description import Block, FeedForward, Linear, Mixture, Table
from foretell.architectures.source import WeightSource
from foretell.backends.gpu.device import Buffer, Device
from foretell.backends.gpu.layouts import LAYOUTS, PANEL, Layout, padded, panels
from foretell.backends.gpu.sizes import round_up
from foretell.backends.gpu.support import unsupported
from foretell.backends.machine import check_memory
from foretell.checkpoints.gguf.file import Blocks, floats_of
from foretell.checkpoints.tensors import check_finite
from foretell.core.background import loading
from foretell.core.checks import size_of
from foretell.core.errors import ForetellError
from foretell.core.sampling import Floats

_PIECE_WEIGHTS = 1 << 22  # that are converted and uploaded at once
_MOST_TASKS = 65_535  # workgroups along one axis
_ASKED = {"f32": "f32", "f16": "f16", "bf16": "bf16", "int8": "Q8_0"}


class Matrix(NamedTuple):
    """Linear parts side by side. With experts, one such row of parts for each."""

    # Buffers, each with its first task and its count of them. A task is one workgroup's panels.
    shards: list[tuple[Buffer, int, int]]
    layouts: tuple[Layout, ...]
    tasks: int  # for each expert
    inputs: int  # with their padding
    outputs: int

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer, _, _ in self.shards)


class _Strip(NamedTuple):
    part: Linear | Table
    rows: range
    output: int  # where the first of them goes


class _Piece(NamedTuple):
    strips: tuple[_Strip, ...]  # one, or gates and then ups
    tasks: int


def experts_of(block: FeedForward | Mixture) -> list[FeedForward]:
    """A shared expert is the last, and a dense block is its own."""
    if isinstance(block, FeedForward):
        return [block]
    return [*block.experts, *filter(None, [block.shared])]


class Weights:
    """Immutable once loaded, so a target and its "self" drafts share one."""

    def __init__(
        self,
        name: str,
        device: Device,
        description: parts.Description,
        source: WeightSource,
        layers: Sequence[int],
        format: str | None,
    ) -> None:
        """`format` is None to keep what is stored."""
        self.name, self.device, self.description, self._source = name, device, description, source
        own, kept = description.parts(layers), [description.layers[index] for index in layers]
        blocks: list[Any] = [block for each in kept for block in (each.mixer, each.feed_forward)]
        self._stored = lru_cache(2)(source.matrix)  # which may have to reorder the rows
        # A workgroup rounds one head's outputs, so each head is padded to whole groups.
        self._heads: dict[parts.Part, int] = {}
        self._heads |= {b.output: b.head_dim for b in blocks if isinstance(b, parts.Attention)}
        self._heads |= {b.output: b.norm.size for b in blocks if isinstance(b, parts.DeltaNet)}
        routers = [part for part in own if isinstance(part, Linear) and part.precise]
        matrices = [p for p in own if isinstance(p, Linear | Table) and p not in routers]
        self._layouts = {part: self._layout(part, format) for part in matrices}
        tied = description.embeddings if source.tied else None
        needed, self._uploaded = sum(self._bytes(p, p.shape[0]) for p in matrices if p != tied), 0
        if not device.has_own_memory:
            check_memory(name, needed)
        try:
            self.head = self._side_by_side([[description.head]])
            self.embeddings = self.head if tied else self._side_by_side([[description.embeddings]])
            self.blocks = {block: self._block(block) for block in loading(name, blocks)}
        except MemoryError as error:
            room = f"{device.name} had room for {size_of(self._uploaded)}"
            raise ForetellError(f"{name}'s weights need {size_of(needed)}, and {room}") from error
        self._stored.cache_clear()
        small = [part for part in own if isinstance(part, parts.Norm | parts.Vector)]
        self.vectors: dict[parts.Part, Floats] = {part: source.weights(part) for part in small}
        for part in routers:
            self.vectors[part] = floats_of(source.matrix(part))
            check_finite(self.vectors[part], f"{part.name} of {name}")

    def _block(self, block: Block | Mixture) -> tuple[Matrix, Matrix]:
        """Its inputs and its output."""
        if isinstance(block, FeedForward | Mixture):
            experts = experts_of(block)
            return self._activated(experts), self._side_by_side([[e.output] for e in experts])
        return self._side_by_side([block.inputs]), self._side_by_side([[block.output]])

    def _side_by_side(self, experts: Sequence[Sequence[Linear | Table]]) -> Matrix:
        pieces = []
        for own in experts:
            outputs = 0
            for part in own:
                for rows in self._runs(part, part.shape[0]):
                    strip = _Strip(part, rows, outputs + rows.start)
                    pieces.append(_Piece((strip,), -(-len(rows) // PANEL)))
                outputs += part.shape[0]
        return self._upload(pieces, len(experts), outputs)

    def _activated(self, experts: Sequence[FeedForward]) -> Matrix:
        """A task has 32 gates and their ups. Narrower experts have empty tasks at the end."""
        pieces, widest = [], max(each.output.inputs for each in experts)
        for expert in experts:
            gates, ups, inner = expert.inputs[0], expert.inputs[-1], expert.output.inputs
            is_gated = sum(part.outputs for part in expert.inputs) > inner
            gate_rows, up_rows = range(inner), range(ups.outputs)[-inner:] if is_gated else range(0)
            for run in self._runs(gates, widest):
                strips = (
                    _Strip(part, rows[run.start : run.stop], run.start)
                    for part, rows in ((gates, gate_rows), (ups, up_rows))
                )
                pieces.append(_Piece(tuple(strips), -(-len(run) // 32)))
        return self._upload(pieces, len(experts), widest)

    def _runs(self, part: Linear | Table, count: int) -> Iterator[range]:
        weights = min(_PIECE_WEIGHTS, self.device.largest_buffer // 32)
        step = min(round_up(1 + weights // self._inputs(part), 32), _MOST_TASKS // 32 * 32)
        return (range(count)[start : start + step] for start in range(0, count, step))

    def _upload(self, pieces: Sequence[_Piece], experts: int, outputs: int) -> Matrix:
        """Into as few buffers as the device allows."""
        groups: list[list[_Piece]] = [[]]
        size = tasks = 0
        for piece in pieces:
            size, tasks = size + self._size(piece), tasks + piece.tasks
            if size > self.device.largest_buffer or (tasks > _MOST_TASKS and experts == 1):
                size, tasks = self._size(piece), piece.tasks
                groups.append([])
            groups[-1].append(piece)
        shards, first = [], 0
        for group in groups:
            shards.append((self._buffer(group), first, sum(piece.tasks for piece in group)))
            first += shards[-1][2]
        held = {strip.part for piece in pieces for strip in piece.strips}
        layouts = tuple(sorted({self._layouts[part] for part in held}))
        inputs = round_up(max(map(self._inputs, held)), 64)
        return Matrix(shards, layouts, first // experts, inputs, outputs)

    def _buffer(self, pieces: Sequence[_Piece]) -> Buffer:
        buffer, entries = Buffer(self.device, sum(map(self._size, pieces))), []
        at = 16 * sum(piece.tasks * len(piece.strips) ** 2 for piece in pieces)
        for strips, tasks in pieces:
            halves = []
            for strip in strips:
                own = self._entries(strip, at, tasks * len(strips))
                halves.append(own.reshape(tasks, -1))
                at += self._write(buffer, strip, at) if strip.rows else 0
            entries.append(np.hstack(halves))
        buffer.write(np.vstack(entries))
        return buffer

    def _entries(self, strip: _Strip, at: int, count: int) -> NDArray[np.uint32]:
        """For so many panels, as `panel_at` reads them. Those past its rows are empty."""
        layout, inputs = self._layouts[strip.part], self._inputs(strip.part)
        index = np.arange(count)
        rows = np.clip(len(strip.rows) - PANEL * index, 0, PANEL)
        starts = (at + layout.panel_bytes(inputs) * index) // 16
        kinds = (rows > 0) * layout.units(inputs) << 8 | layout.number
        return np.stack([starts, kinds, strip.output + PANEL * index, rows], 1).astype(np.uint32)

    def _write(self, buffer: Buffer, strip: _Strip, at: int) -> int:
        part, rows = strip.part, slice(strip.rows.start, strip.rows.stop)
        own = self._stored(part)
        own = own._replace(data=own.data[rows]) if isinstance(own, Blocks) else own[rows]
        if self._inputs(part) != part.shape[1]:
            heads = floats_of(own).reshape(len(strip.rows), -1, self._heads[part])
            own = padded(heads, 32).reshape(len(heads), -1)
        biases = np.zeros(len(strip.rows), np.float32)
        if isinstance(part, Linear) and part.bias:
            biases[:] = self._source.bias(part)[rows]
        data = panels(self._layouts[part], own, biases, f"{part.name} of {self.name}")
        buffer.write(data, at)
        self._uploaded += data.nbytes
        if self._uploaded % (8 * _PIECE_WEIGHTS) < data.nbytes:
            self.device.wait()  # until then, wgpu holds a copy of all that was written
        return data.nbytes

    def _layout(self, part: Linear | Table, format: str | None) -> Layout:
        if format and format not in _ASKED:
            raise unsupported(self.name, f"weights={format}")
        name = self._source.format_of(part)
        if format and isinstance(part, Linear):
            name = _ASKED[format]
        elif name not in LAYOUTS:
            raise unsupported(self.name, f"{name} tensors")
        elif name.isupper() and self._inputs(part) != part.shape[1]:
            name = "f32"  # its groups straddle the heads, and this holds their values exactly
        return LAYOUTS[name]

    def _inputs(self, part: Linear | Table) -> int:
        head = self._heads.get(part, 32)
        return part.shape[1] * round_up(head, 32) // head

    def _bytes(self, part: Linear | Table, rows: int) -> int:
        return -(-rows // PANEL) * self._layouts[part].panel_bytes(self._inputs(part))

    def _size(self, piece: _Piece) -> int:
        """With its entries."""
        data = sum(self._bytes(strip.part, len(strip.rows)) for strip in piece.strips)
        return data + 16 * piece.tasks * len(piece.strips) ** 2
