"""One GGUF file: its metadata, and where its tensors lie.

The `gguf` package is slow to import, takes seconds over a vocabulary, and trusts every count.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from foretell.core.errors import ForetellError, explained
from foretell.core.sampling import Floats

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by the type of a value
_STRING, _ARRAY = 8, 9
_MOST_KEYS = _MOST_TENSORS = 1 << 16
_MOST_ITEMS = 1 << 22  # of an array
_MOST_HEADER_BYTES = 1 << 28
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_LENGTH = struct.Struct("<Q")
# By a tensor's type: its name, and the weights and the bytes of a block.
TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 30: ("BF16", 1, 2), 28: ("F64", 1, 8),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8),
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 40), 41: ("Q1_0", 128, 18),
    10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    19: ("IQ1_S", 256, 50), 29: ("IQ1_M", 256, 56), 16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74), 22: ("IQ2_S", 256, 82), 18: ("IQ3_XXS", 256, 98),
    21: ("IQ3_S", 256, 110), 20: ("IQ4_NL", 32, 18), 23: ("IQ4_XS", 256, 136),
    34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36),
    43: ("F8_E4M3", 1, 1),
}  # fmt: skip


class Blocks(NamedTuple):
    """A quantized matrix."""

    type: str  # such as "Q4_K"
    data: NDArray[np.uint8]  # [row, byte]
    scale: float = 1  # of every weight

    def floats(self) -> Floats:
        import gguf

        values: Floats
        if self.type == "F8_E4M3":
            values = self.data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        else:
            with explained(f"cannot dequantize {self.type}"):
                values = gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])
        return values if self.scale == 1 else values * np.float32(self.scale)


def floats_of(stored: NDArray[Any] | Blocks) -> Floats:
    """A copy."""
    return stored.floats() if isinstance(stored, Blocks) else stored.astype(np.float32)


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # as in numpy: a row is last
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def part(self, start: int, count: int) -> "Tensor":
        """Of a matrix's rows, or of a vector of floats."""
        each = self.nbytes // self.shape[0]
        row_bytes = self.row_bytes if self.shape[1:] else count * each
        return Tensor(
            self.path, self.offset + start * each, self.type, (count, *self.shape[1:]), row_bytes
        )

    def read(self) -> NDArray[Any] | Blocks:
        """A view of the file. Copy what is to be kept: mapped pages count as memory."""
        view = np.memmap(self.path, np.uint8, "r", self.offset, (*self.shape[:-1], self.row_bytes))
        if self.type not in FLOATS:
            return Blocks(self.type, np.asarray(view))
        values: NDArray[Any] = view.view(FLOATS[self.type])
        return np.require(values, requirements=["ALIGNED", "ENSUREARRAY"])


@dataclass(frozen=True)
class Strings:
    """An array of strings. It is read only when asked for, so that it holds no memory."""

    path: Path
    offset: int
    size: int  # bytes

    def __iter__(self) -> Iterator[str]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data, at = file.read(self.size), 0
        while at < len(data):
            start, at = at + 8, at + 8 + _LENGTH.unpack_from(data, at)[0]
            yield data[start:at].decode(errors="replace")


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.at = 0
        self._path = path
        self._data = data

    def take(self, size: int) -> bytes:
        self._check(self.at + size)
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise ValueError(f"it claims {count} {what}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind != _ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        item, count = self.number("I"), self.count("items", _MOST_ITEMS)
        if item in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[item])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if item != _STRING:
            raise ValueError(f"a value has the unknown type {item}")
        start = at = self.at
        last = len(self._data) - 8
        for _ in range(count):
            at += 8 + (_LENGTH.unpack_from(self._data, at)[0] if at <= last else 0)
        self._check(at)
        self.at = at
        return Strings(self._path, start, at - start)

    def _check(self, end: int) -> None:
        if end > min(len(self._data), _MOST_HEADER_BYTES):
            raise ValueError("its header runs past the end of the file")


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors, every one of which lies within the file."""
    with explained(f"cannot read {path}"), path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ForetellError(f"{path} is not a GGUF file: it does not begin with those letters")
        with (
            explained(f"{path} is damaged or incomplete"),
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return _parse(path, _Header(path, data), len(data))


def _parse(path: Path, header: _Header, size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    header.take(4)
    if (version := header.number("I")) not in (2, 3):
        raise ForetellError(f"{path} has GGUF version {version}; little-endian 2 and 3 are read")
    count, keys = header.count("tensors", _MOST_TENSORS), header.count("keys", _MOST_KEYS)
    metadata = {header.string(): header.value() for _ in range(keys)}
    listed = []
    for _ in range(count):
        name = header.string()
        sizes = [header.number("Q") for _ in range(header.count("dimensions", 4, "I"))]
        listed.append((name, (*reversed(sizes),) or (1,), header.number("I"), header.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("general.alignment is not a positive number")
    start, tensors = header.at + -header.at % alignment, {}
    for name, shape, number, offset in listed:
        if number not in TYPES:
            raise ValueError(f"the tensor {name} has the unknown type {number}")
        kind, inputs, block_bytes = TYPES[number]
        row_bytes = shape[-1] // inputs * block_bytes
        tensors[name] = tensor = Tensor(path, start + offset, kind, shape, row_bytes)
        if shape[-1] % inputs or not tensor.nbytes:
            raise ValueError(f"the tensor {name} cannot have the shape {shape} in {kind}")
        if tensor.offset + tensor.nbytes > size:
            raise ValueError(f"the tensor {name} runs past the end of the file")
    return metadata, tensors
