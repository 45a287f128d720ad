"""Tensors in safetensors files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from foretell.core.errors import ForetellError, explained
from foretell.core.sampling import Floats

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_INTEGERS = {"I64": "<i8", "I32": "<i4"}
_CHECKED_ROWS = 4096  # at a time, which bounds the memory that a check takes


def check_finite(values: NDArray[Any], what: str) -> None:
    for start in range(0, len(values), _CHECKED_ROWS):
        if not np.isfinite(values[start : start + _CHECKED_ROWS]).all():
            raise ForetellError(f"{what} holds values that are not finite")


def stamp(file: Path) -> tuple[int, ...]:
    """It changes whenever the file does, and takes no time to read."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Tensors:
    """Safetensors files. The library checks them, but would copy each tensor that it read."""

    def __init__(self, owner: str, files: Iterable[Path]) -> None:
        self._owner = owner
        self._places: dict[str, tuple[Path, int]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self.stamps = []
        for file in files:
            with (
                explained(f"{file.name} of {owner} is damaged"),
                safe_open(file, "np") as checked,
                file.open("rb") as raw,
            ):
                self.stamps.append(stamp(file))
                header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
                for name in checked.offset_keys():
                    self._places[name] = (file, raw.tell() + header[name]["data_offsets"][0])
                    self.shapes[name] = tuple(header[name]["shape"])
                    self.dtypes[name] = header[name]["dtype"]

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise ForetellError(f"{self._owner} lacks the tensor {name}")
        if self.shapes[name] != shape:
            raise ForetellError(
                f"the tensor {name} of {self._owner} has shape {self.shapes[name]}, "
                f"but its config asks for {shape}"
            )

    def read(self, name: str, *, integers: bool = False) -> NDArray[Any]:
        """A view of the file. Copy what is to be kept: mapped pages count as memory."""
        file, offset = self._places[name]
        with explained(f"cannot read the {self.dtypes[name]} tensor {name} of {self._owner}"):
            dtype = (_DTYPES | _INTEGERS if integers else _DTYPES)[self.dtypes[name]]
            view = np.memmap(file, dtype, "r", offset, self.shapes[name])
        return np.require(view, requirements=["ALIGNED", "ENSUREARRAY"])

    def read_bytes(self, name: str) -> NDArray[np.uint8]:
        """A view of a tensor whose items are bytes, of whatever type."""
        file, offset = self._places[name]
        return np.asarray(np.memmap(file, np.uint8, "r", offset, self.shapes[name]))

    def read_floats(self, name: str) -> Floats:
        """A copy in float32, checked."""
        values = self.read(name).astype(np.float32)
        check_finite(values, f"the tensor {name} of {self._owner}")
        return values
