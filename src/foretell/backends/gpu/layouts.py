"""How weights lie on the GPU. shaders/layouts.wgsl reads them.

A panel is 16 outputs: their biases, and then a block of each at a time, interleaved in pieces of 16
bytes. A block has 16 floats or 256 quantized weights, whose bytes are those of the GGUF file.
"""

from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from foretell.backends.gpu.sizes import round_up
from foretell.checkpoints.gguf.file import FLOATS, Blocks
from foretell.checkpoints.tensors import check_finite
from foretell.core.sampling import Floats

PANEL = 16  # outputs


class Layout(NamedTuple):
    number: int
    name: str
    fields: tuple[int, ...]  # bytes of each part of one of the file's blocks. Two bytes are an f16
    has_minimums: bool  # which follow the scale

    @property
    def is_float(self) -> bool:
        return self.name.islower()

    @property
    def gathered(self) -> int:
        """The file's blocks in one of its own."""
        return 1 if self.is_float or self.name.endswith("_K") else 8

    @property
    def block_bytes(self) -> int:
        return round_up(self.gathered * sum(self.fields), 4)

    def units(self, inputs: int) -> int:
        return -(-inputs // (16 if self.is_float else 64))

    def panel_bytes(self, inputs: int) -> int:
        blocks = -(-inputs // (16 if self.is_float else 256))
        return PANEL * (4 + blocks * self.block_bytes)


_FIELDS = {
    "f32": (64,), "f16": (32,), "bf16": (32,),
    "Q4_0": (2, 16), "Q4_1": (2, 2, 16), "Q5_0": (2, 4, 16), "Q5_1": (2, 2, 4, 16), "Q8_0": (2, 32),
    "Q4_K": (2, 2, 140), "Q5_K": (2, 2, 172), "Q6_K": (208, 2),
}  # fmt: skip
LAYOUTS = {
    name: Layout(number, name, fields, has_minimums=fields[:2] == (2, 2))
    for number, (name, fields) in enumerate(_FIELDS.items())
}


def panels(layout: Layout, rows: NDArray[Any] | Blocks, biases: Floats, what: str) -> NDArray[Any]:
    """[panel, byte], padded with zeros."""
    data, size = _encoded(layout, rows, what), sum(layout.fields)
    blocks = padded(data, PANEL, layout.gathered * size)
    blocks = blocks.reshape(len(blocks), -1, layout.gathered, size)
    fields = np.split(blocks, np.cumsum(layout.fields)[:-1], axis=3)
    for field in fields:
        if field.shape[3] == 2:
            check_finite(field.view(np.float16), what)
    if layout.gathered > 1:
        blocks = np.concatenate([each.reshape(*blocks.shape[:2], -1) for each in fields], axis=2)
    blocks = padded(blocks.reshape(len(blocks) // PANEL, PANEL, blocks.shape[1], -1), 4)

    whole = layout.block_bytes // 16 * 16  # Q6_K has one word more, for its scale
    pieces = blocks[..., :whole].view("V16").transpose(0, 2, 3, 1).copy().view(np.uint8)
    words = blocks[..., whole:].swapaxes(1, 2)
    count, depth = pieces.shape[:2]
    body = np.concatenate([pieces.reshape(count, depth, -1), words.reshape(count, depth, -1)], 2)
    first = padded(biases, PANEL).view(np.uint8)
    return np.hstack([first.reshape(count, -1), body.reshape(count, -1)])


def padded(values: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """With zeros, until its last axes are multiples of these."""
    aligned = (1,) * (values.ndim - len(multiples)) + multiples
    missing = [(0, -size % each) for size, each in zip(values.shape, aligned, strict=True)]
    return np.pad(values, missing) if any(after for _, after in missing) else values


def _encoded(layout: Layout, rows: NDArray[Any] | Blocks, what: str) -> NDArray[np.uint8]:
    """[row, byte], as a GGUF file would hold them."""
    if isinstance(rows, Blocks):
        if rows.type == layout.name:
            return np.ascontiguousarray(rows.data)
        rows = rows.floats()
    values = np.ascontiguousarray(rows, FLOATS.get(layout.name.upper(), np.float32))
    check_finite(values, what)
    if not layout.is_float:
        return gguf.quantize(padded(values, 32), gguf.GGMLQuantizationType[layout.name])
    return values.view(np.uint8)
