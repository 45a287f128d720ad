"""Weights in the blocks of each GGUF type."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
# Where a block's f16 numbers lie, for the types that the package cannot quantize to.
_HALVES = {
    "Q2_K": [80, 82],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q3_K": [108],
} | {each.name: [0] for each in Type if each.name.startswith("IQ")}


def quantized(weights, kind, seed=0):
    """For some types these are random blocks, whose values are only of the weights' size."""
    if kind not in (*_HALVES, "NVFP4"):
        return gguf.quantize(weights, Type[kind])
    inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (weights.size // inputs, size), np.uint8)
    if kind == "NVFP4":  # FP8 scales around 0.02, of which some are subnormal
        blocks[:, :4] %= 20
        return blocks.reshape(len(weights), -1)

    def set_halves(unit):
        if kind == "IQ1_M":  # in the top nibbles of four numbers
            halves = np.float16(unit * random.uniform(0.5, 1.5, (len(blocks), 1))).view(np.uint16)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves >> [0, 4, 8, 12] & 15) << 4
            return
        for at, times in zip(
            _HALVES[kind], (1, {"Q2_K": 1.5, "Q4_K": 7.5}.get(kind, 15.5)), strict=False
        ):
            halves = np.float16(unit * times * random.uniform(0.5, 1.5, (len(blocks), 1)))
            blocks[:, at : at + 2] = halves.view(np.uint8)

    set_halves(0.01)
    set_halves(0.01 * weights.std() / gguf.dequantize(blocks, Type[kind]).std())
    return blocks.reshape(len(weights), -1)
