"""The integer formats: GGUF's types, and q4."""

import gguf
import numpy as np
import pytest

import foretell
from foretell import DraftModel
from foretell.backends.native import _core
from foretell.backends.native.formats import GGML_TYPES
from foretell.backends.native.model import new_processor
from foretell.backends.native.weights import pack
from foretell.checkpoints.gguf.file import Blocks
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import ggufs
import tiny
from quants import quantized

TYPES = list(GGML_TYPES)
GROWTH = {"Q4_1": 1.2, "IQ1_S": 1.17, "IQ2_XXS": 1.13, "IQ2_XS": 1.11, "IQ3_XXS": 1.09}  # in memory
TOKENS = tiny.random_tokens(20)
# Rounding each activation to 8 bits leaves about 0.5% of error in a product, and 2% in logits.
TOLERANCE = 0.04


@pytest.fixture(scope="module")
def wide():
    return tiny.model(**ggufs.WIDE)


def error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def logits_of(path, **options):
    return tiny.chain_logits(Target.load(ModelSpec(path, **options)).model, TOKENS)


@pytest.mark.parametrize("kind", TYPES)
def test_every_number_of_a_file_is_kept(instruction_set, kind):
    weights = np.random.default_rng(0).standard_normal((45, 768), np.float32)
    blocks, processor = Blocks(kind, quantized(weights, kind)), new_processor(2)
    matrix = pack(processor, blocks, kind)
    assert np.array_equal(matrix.unpack(processor, range(45)), blocks.floats())
    assert matrix.nbytes / 64 <= GROWTH.get(kind, 1.04) * blocks.data.nbytes / 45
    assert matrix.nbytes == GGML_TYPES[kind].bits * 64 * 768 / 8


@pytest.mark.parametrize("kind", [*TYPES, "TQ2_0", "F16", "BF16"])
def test_logits_agree_with_transformers_on_the_dequantized_weights(
    wide, kind, tmp_path, monkeypatch, caplog
):
    expected = tiny.reference_logits(ggufs.save(wide, tmp_path / "m.gguf", [kind]), TOKENS)
    for name in _core.instruction_sets():
        monkeypatch.setenv("FORETELL_ISA", name)
        assert error(logits_of(tmp_path / "m.gguf"), expected) < TOLERANCE
    assert ("tensors, which run as int8" in caplog.text) == (kind == "TQ2_0")


@pytest.mark.parametrize(("kind", "scales"), [("Q4_K", slice(4, 8)), ("Q6_K", slice(192, 194))])
def test_a_slip_in_the_scales_would_be_seen(wide, kind, scales, tmp_path):
    expected = tiny.reference_logits(ggufs.save(wide, tmp_path / "m.gguf", [kind]), TOKENS)
    tensors = gguf.GGUFReader(tmp_path / "m.gguf", "r+").tensors
    data = next(tensor.data for tensor in tensors if tensor.name == "blk.0.attn_v.weight")
    data[:, scales] = np.roll(data[:, scales], 1, axis=1)
    assert error(logits_of(tmp_path / "m.gguf"), expected) > 2 * TOLERANCE


def test_a_mixed_file_gives_the_same_bits_with_any_draft(instruction_set, tmp_path):
    ggufs.save(
        tiny.model(**ggufs.WIDE | {"num_hidden_layers": 3}), path := tmp_path / "m.gguf", TYPES
    )
    options = {
        "max_tokens": 40,
        "ignore_eos": True,
        "logprobs": True,
        "temperature": 0.3,
        "seed": 1,
    }
    with foretell.load(path, draft=DraftModel(path, weights="q4", gamma=7), threads=2) as llm:
        drafted = llm.generate(TOKENS, **options)
    with foretell.load(path, draft=None, threads=1) as llm:
        plain = llm.generate(TOKENS, **options)
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    tiny.assert_speculated(drafted)


@pytest.mark.parametrize(("format", "most"), [("q4k", 0.073), ("q5k", 0.036), ("q6k", 0.018)])
def test_the_search_for_scales_comes_near_the_best_for_its_bits(instruction_set, format, most):
    """Rounding to the plain range of each span gives 0.078, 0.038 and 0.020."""
    weights = 0.02 * np.random.default_rng(0).standard_normal((40, 300), np.float32)
    weights[0], weights[1], weights[2] = 0, 0.01, np.abs(weights[2])
    processor = new_processor(2)
    assert error(pack(processor, weights, format).unpack(processor, range(40)), weights) < most


@pytest.mark.parametrize("tied", [False, True])
def test_q4_is_nearer_than_int4(tmp_path, tied):
    built = tiny.model(**ggufs.WIDE, tie_word_embeddings=tied)
    folder, expected = tiny.save(built, tmp_path), tiny.reference_logits(built, TOKENS)
    q4, int4 = (error(logits_of(folder, weights=each), expected) for each in ("q4", "int4"))
    assert q4 < 0.9 * int4
