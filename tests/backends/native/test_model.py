from itertools import accumulate
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from foretell.backends.layers import LayerChoice
from foretell.backends.native import weights
from foretell.backends.native.model import Processor, new_processor
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny
from tiny import native as load
from trees import check_trees

TOKENS = tiny.random_tokens(150)


@pytest.mark.parametrize(("format", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_integer_weights_are_rounded_at_least_as_well_as_by_gguf(instruction_set, format, kind):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    processor, kind = new_processor(1), gguf.GGMLQuantizationType[kind]
    ours = weights.pack(processor, values, format).unpack(processor, range(64))
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert 0.8 < np.linalg.norm(ours - values) / np.linalg.norm(theirs - values) < 1.01


def test_int4_logits_are_those_of_its_rounded_weights(target, instruction_set):
    model, rounded = load(target, "int4"), tiny.model()
    for part, matrix in model.weights.matrices.items():
        values = matrix.unpack(model.weights.processor, range(part.outputs))
        rounded.get_submodule(part.name).weight.data = torch.from_numpy(values)
    expected = tiny.reference_logits(rounded, TOKENS)
    difference = tiny.chain_logits(model, TOKENS) - expected
    assert np.linalg.norm(difference) / np.linalg.norm(expected) < 0.05  # the activations' rounding


@pytest.mark.parametrize(("format", "error"), [("f16", 0.005), ("bf16", 0.04), ("int8", 0.08)])
def test_smaller_formats_stay_close(target, reference, instruction_set, format, error):
    expected = tiny.reference_logits(reference, TOKENS)
    difference = tiny.chain_logits(load(target, format), TOKENS) - expected
    assert error / 20 < np.linalg.norm(difference) / np.linalg.norm(expected) < error


@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_sixteen_bit_files_are_read_exactly(tmp_path, instruction_set, dtype, format):
    built = tiny.model().to(dtype).float()
    built.model.rotary_emb = tiny.model().model.rotary_emb  # whose frequencies are not rounded
    folder = tiny.save(built, tmp_path, dtype)
    assert load(folder).weight_bytes == load(folder, format).weight_bytes
    logits = tiny.chain_logits(load(folder, "f32"), TOKENS)
    assert np.abs(logits - tiny.reference_logits(built, TOKENS)).max() < 1e-4


def test_compact_storage_gives_the_same_bits_from_fewer_bytes(tmp_path, monkeypatch):
    built = tiny.model(hidden_size=192, intermediate_size=320)
    with torch.no_grad():  # weights that do not fit, and groups at both ends of the range
        awkward = built.model.layers[0].mlp.down_proj.weight
        awkward[0, :4] = torch.tensor([0.0, -0.0, 1e-30, -900])
        awkward[32:64] *= 1e-36
        built.lm_head.weight[32:64] *= 1e36
    folder = tiny.save(built, tmp_path, torch.bfloat16)
    compact = load(folder)
    monkeypatch.setenv("FORETELL_COMPACT", "0")
    ordinary = load(folder)
    logits = [tiny.chain_logits(model, TOKENS) for model in (compact, ordinary)]
    assert np.isfinite(logits[0]).all()
    assert logits[0].tobytes() == logits[1].tobytes()
    shrinks = compact.weights.processor.instruction_set == "avx512"
    assert (compact.weight_bytes < 0.82 * ordinary.weight_bytes) == shrinks


@pytest.mark.parametrize(("eight_rows", "pays"), [(1.2, True), (1.4, False)])
def test_compact_storage_is_chosen_by_its_time(monkeypatch, eight_rows, pays):
    """It takes 0.7 of the ordinary form's time for one row."""
    times = accumulate([0, 0.7, 0, 1, 0, eight_rows, 0, 1] * 3)
    monkeypatch.setattr(weights, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    monkeypatch.setattr(weights, "_LEAST_TIMED_WEIGHTS", 100)
    monkeypatch.setattr(Processor, "compacts", True)
    assert weights.compact_pays(new_processor(1), np.ones((64, 32), np.float32)) == pays


def test_chosen_layers_equal_a_model_built_from_them(target):
    built = tiny.model()
    del built.model.layers[1]
    built.model.layers[1].self_attn.layer_idx = 1
    expected, choice, whole = (
        tiny.reference_logits(built, TOKENS),
        LayerChoice(3, (1,)),
        load(target),
    )
    shared = whole.sharing_weights(choice, None)
    assert shared.weights is whole.weights
    for model in (shared, load(target, layers=choice)):
        assert np.abs(tiny.chain_logits(model, TOKENS) - expected).max() < 1e-4


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    settings = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
    return tiny.save(
        tiny.model("qwen3", head_dim=20, **settings), tmp_path_factory.mktemp("window")
    )


@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "int8", "int4"])
def test_every_node_of_random_trees_has_the_bits_of_plain_decoding(
    windowed, instruction_set, format
):
    check_trees(load(windowed, format), load(windowed, format, threads=1), len(format), 7)


@pytest.mark.parametrize("chunk", [1, 7, 64, 65])
def test_the_prompts_chunk_size_changes_no_bit(windowed, instruction_set, chunk):
    model = load(windowed, "bf16")
    cache = model.new_cache()
    for start in range(0, len(TOKENS), chunk):
        tree = Tree.chain(TOKENS[start : start + chunk])
        logits = model.forward([Step(cache, tree, int(start + chunk >= len(TOKENS)))])[0]
        cache.keep(range(len(tree)))
    assert logits.values.tobytes() == tiny.chain_logits(model, TOKENS)[-1].tobytes()


def test_a_fork_and_its_origin_do_not_disturb_each_other(target):
    model = load(target)
    cache = model.new_cache()
    model.forward([Step(cache, Tree.chain(TOKENS[:100]), 0)])
    cache.keep(range(100))
    fork = cache.fork(90)
    cache.truncate(70)
    model.forward([Step(cache, Tree.chain([1] * 40), 0)])
    logits = model.forward([Step(fork, Tree.chain(TOKENS[90:]), 1)])[0]
    assert logits.values.tobytes() == tiny.chain_logits(model, TOKENS)[-1].tobytes()


def test_cache_memory_follows_the_tokens_in_use(target):
    model = load(target)
    cache = model.new_cache()
    assert cache.nbytes == 0
    model.forward([Step(cache, Tree.chain([1] * 500), 0)])
    full = cache.nbytes
    cache.keep(range(10))
    assert 0 < cache.nbytes <= full / 4
