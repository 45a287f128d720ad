"""Matrices that safetensors files hold in FP8, NVFP4 or MXFP4, with their scales beside them.

transformers' own FP8, NVIDIA's ModelOpt and compressed-tensors differ only in the names.
"""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from foretell.checkpoints.gguf.file import Blocks
from foretell.checkpoints.tensors import Tensors
from foretell.core.errors import UnsupportedModelError
from foretell.core.sampling import Floats

Settings = Mapping[str, Any]  # a config's `quantization_config`

_FP8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
_METHODS = ("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors", "mxfp4")
_MXFP4_SPAN = 32
_NVFP4_SPAN = 16  # weights that share a scale
_NVFP4_BLOCK = 64  # weights in a block of GGUF's


def is_read(settings: Settings) -> bool:
    """Whether scales are all that the weights need. Some methods also rotate the activations."""
    if settings.get("quant_method") not in _METHODS:
        return False
    is_changed = settings.get("transform_config") or settings.get("sparsity_config")
    return not is_changed and all(each.get("type") == "float" for each in _schemes(settings))


def _schemes(settings: Settings) -> list[Settings]:
    return [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]


class Fp8:
    """It has one scale, one for each row, or one for each block. Stacked experts have their own."""

    format = "FP8"

    def __init__(self, tensors: Tensors, weight: str, scale: str, settings: Settings) -> None:
        self._tensors = tensors
        self.names = (weight, scale)
        self.shape = tensors.shapes[weight]
        *stack, rows, inputs = self.shape
        stated = [settings, *_schemes(settings)]
        blocks = [each.get("weight_block_size") or each.get("block_structure") for each in stated]
        for block in (*filter(None, blocks), (rows, inputs), (1, inputs)):
            self._block, self._grid = block, (-(-rows // block[0]), -(-inputs // block[1]))
            if math.prod(tensors.shapes[scale]) == math.prod((*stack, *self._grid)):
                return
        raise UnsupportedModelError(
            f"the native back end does not read FP8 scales of shape {tensors.shapes[scale]} for "
            f"weights of shape {self.shape}, as {scale} has"
        )

    def read(self, expert: int) -> Floats:
        weight, scale = self.names
        own = expert if len(self.shape) == 3 else 0
        codes = self._tensors.read_bytes(weight).reshape(-1, *self.shape[-2:])[own]
        scales = self._tensors.read(scale).reshape(-1, *self._grid)[own].astype(np.float32)
        numbers = np.arange(256, dtype=np.uint8).view(_FP8[self._tensors.dtypes[weight]])
        values: Floats = numbers.astype(np.float32)[codes]
        rows, inputs = self._block
        for index, band in enumerate(scales):
            values[index * rows : (index + 1) * rows] *= band.repeat(inputs)[: values.shape[1]]
        return values


class Nvfp4:
    """It has an FP8 scale for each 16 weights, and one number that scales them all."""

    format = "NVFP4"

    def __init__(self, tensors: Tensors, weight: str, scales: str, overall: str) -> None:
        self._tensors = tensors
        self.names = (weight, scales, overall)
        *rows, pairs = tensors.shapes[weight]
        self.shape = (*rows, 2 * pairs)
        if len(rows) != 1 or 2 * pairs % _NVFP4_BLOCK or tensors.dtypes[scales] != "F8_E4M3":
            raise UnsupportedModelError(
                f"the native back end reads NVFP4 only as matrices of {_NVFP4_BLOCK} inputs or a "
                f"multiple, with FP8 scales, which {weight} is not"
            )
        tensors.require(scales, (*rows, 2 * pairs // _NVFP4_SPAN))

    def read(self, expert: int) -> Blocks:
        weight, scales, overall = self.names
        spans = self._tensors.read_bytes(weight).reshape(-1, 4, _NVFP4_SPAN // 2)
        levels = _as_in_gguf(spans).reshape(len(spans), -1)
        parts = [self._tensors.read_bytes(scales).reshape(-1, 4), levels]
        scale = np.float32(self._tensors.read(overall).item())
        scale = 1 / scale if overall.endswith("global_scale") else scale
        return Blocks(self.format, np.hstack(parts).reshape(self.shape[0], -1), float(scale))


class Mxfp4:
    """gpt-oss's stacks of experts, with a power of two for each 32 weights."""

    format = "MXFP4"

    def __init__(self, tensors: Tensors, blocks: str, scales: str) -> None:
        self._tensors = tensors
        self.names = (blocks, scales)
        count, rows, spans = tensors.shapes[scales]
        tensors.require(blocks, (count, rows, spans, _MXFP4_SPAN // 2))
        self.shape = (count, spans * _MXFP4_SPAN, rows)  # as floats, it is stored transposed

    def read(self, expert: int) -> Blocks:
        spans, scales = (self._tensors.read_bytes(name)[expert] for name in self.names)
        blocks = np.concatenate([scales[..., None], _as_in_gguf(spans)], axis=-1)
        return Blocks(self.format, blocks.reshape(len(blocks), -1))


def _as_in_gguf(spans: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte here has two neighbours, and there a weight from each half of its span."""
    first, second = np.split(spans, 2, axis=-1)
    pairs = np.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], axis=-1)
    return pairs.reshape(spans.shape)


def find(tensors: Tensors, settings: Settings) -> dict[str, Fp8 | Nvfp4 | Mxfp4]:
    """By the names that they would have if they were not quantized."""
    found: dict[str, Fp8 | Nvfp4 | Mxfp4] = {}
    for stored, dtype in tensors.dtypes.items():
        stack = stored.removesuffix("_blocks")
        if dtype == tensors.dtypes.get(f"{stack}_scales") == "U8":
            found[stack] = Mxfp4(tensors, stored, f"{stack}_scales")
        name = stored.removesuffix("_packed")
        for scale in {f"{name}_scale_inv", f"{name}_scale"} & tensors.dtypes.keys():
            if dtype in _FP8 and len(tensors.shapes[stored]) > 1:
                found[name] = Fp8(tensors, stored, scale, settings)
            for overall in {f"{name}_scale_2", f"{name}_global_scale"} & tensors.dtypes.keys():
                if dtype == "U8":
                    found[name] = Nvfp4(tensors, stored, scale, overall)
    return found
