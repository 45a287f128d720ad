"""The matrix product: its integer sums at their limits, and its bits whatever its speed."""

import numpy as np
import pytest

from foretell.backends.native import _core, prefetch
from foretell.backends.native.formats import GGML_TYPES
from foretell.backends.native.model import new_processor
from foretell.backends.native.weights import pack
from foretell.checkpoints.gguf.file import Blocks

from quants import quantized

K_QUANTS = ["Q4_K", "Q5_K", "Q6_K"]
WEIGHTS = np.random.default_rng(0).standard_normal((150, 768), np.float32)


def times(processor, matrix, inputs):
    projection = _core.Projection([_core.Linear(matrix, [], None)])
    return projection.apply(processor, np.ascontiguousarray(inputs, np.float32))


def error(blocks, inputs):
    """Of the worst row, against the `gguf` package's reading of the blocks."""
    processor, expected = new_processor(1), inputs @ blocks.floats().T.astype(np.float64)
    wrong = times(processor, pack(processor, blocks, blocks.type), inputs) - expected
    return max(np.linalg.norm(wrong, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("kind", K_QUANTS)
@pytest.mark.parametrize("levels", [0x00, 0xFF])
def test_the_largest_levels_and_scales_overflow_nothing(instruction_set, kind, levels):
    data = np.full(quantized(WEIGHTS[:1, :256], kind).shape, levels, np.uint8)
    if kind == "Q6_K":
        data[0, 192:208], data[0, 208:] = 0x80, np.float16([1]).view(np.uint8)
    else:
        data[0, :4], data[0, 4:16] = np.float16([1, 1]).view(np.uint8), 0xFF
    one_group = np.where(np.arange(256) < 32, 1, 0.01)
    inputs = np.array([np.ones(256), -np.ones(256), one_group, -one_group])
    assert error(Blocks(kind, data), inputs) < 0.02


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_inputs_that_match_a_rows_signs_overflow_nothing(instruction_set, kind):
    blocks = Blocks(kind, quantized(WEIGHTS, kind), 0.3)
    signs = np.sign(blocks.floats())
    assert error(blocks, np.concatenate([signs, -signs, np.ones((1, 768))])) < 0.02


@pytest.mark.parametrize("format", ["q4k", "q5k", "q6k"])
def test_an_outlier_leaves_the_other_groups_their_precision(instruction_set, format):
    """With one scale for the whole block, the error would be 60 / 127 / sqrt(12), or 0.14."""
    weights, inputs = WEIGHTS.copy(), np.random.default_rng(1).standard_normal((4, 768))
    weights.reshape(-1, 256)[:, :32], inputs[:, ::256] = 0, 60
    matrix = pack(processor := new_processor(1), weights, format)
    expected = inputs @ matrix.unpack(processor, range(len(weights))).T
    wrong = times(processor, matrix, inputs) - expected
    assert np.linalg.norm(wrong) < 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", [*GGML_TYPES, "q4k", "q6k", "f16", "bf16", "compact"])
def test_a_row_has_the_same_bits_among_any_rows_threads_and_prefetch(instruction_set, kind):
    weights = Blocks(kind, quantized(WEIGHTS, kind)) if kind.isupper() else WEIGHTS[:, :680]
    inputs = np.random.default_rng(1).standard_normal((33, 768 if kind.isupper() else 680))
    inputs[::5, 7], inputs[3] = 50, 0
    alone, shared = new_processor(1), new_processor(3)
    matrix = pack(alone, weights, kind)
    expected = np.concatenate([times(alone, matrix, row[None]) for row in inputs])
    for rows in range(1, 34):
        shared.set_prefetch(*prefetch.CHOICES[rows % len(prefetch.CHOICES)])
        assert np.array_equal(times(shared, matrix, inputs[-rows:]), expected[-rows:])
