import numpy as np
import pytest
import torch

from foretell.backends.layers import LayerChoice
from foretell.backends.native.model import NativeModel, new_processor
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny

TRAINED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", **TRAINED}
TUNED_YARN = YARN | {"beta_fast": 8.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 80}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "tuned yarn": ("qwen3", {"head_dim": 32, "rope_parameters": TUNED_YARN}),
}
TOKENS = tiny.random_tokens(150)


def load(folder, format=None, threads=2, **options):
    return NativeModel.load(
        Checkpoint(Folder.find(folder)), new_processor(threads), format, **options
    )


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    built = tiny.model(family, **settings)
    folder = tiny.save(built, tmp_path_factory.mktemp(family), max_shard_size="200KB")
    return folder, tiny.reference_logits(built, TOKENS)


def test_logits_agree_with_transformers(saved, instruction_set):
    folder, expected = saved
    assert np.abs(tiny.chain_logits(load(folder), TOKENS) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("format", "error"), [("f16", 0.005), ("bf16", 0.04), ("int8", 0.08), ("int4", 0.6)]
)
def test_smaller_formats_stay_close(target, reference, instruction_set, format, error):
    expected = tiny.reference_logits(reference, TOKENS)
    difference = tiny.chain_logits(load(target, format), TOKENS) - expected
    assert error / 20 < np.linalg.norm(difference) / np.linalg.norm(expected) < error


@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_sixteen_bit_files_are_read_exactly(tmp_path, instruction_set, dtype, format):
    built = tiny.model().to(dtype).float()
    built.model.rotary_emb = tiny.model().model.rotary_emb  # whose frequencies are not rounded
    folder = tiny.save(built, tmp_path, dtype)
    assert load(folder).weights.format == format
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


def random_tree(random, count):
    parents = [
        int(random.integers(max(-1, node - random.choice([1, 3, 99])), node))
        for node in range(count)
    ]
    return Tree(tuple(random.integers(0, 256, count).tolist()), tuple(parents))


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= 0 else []


@pytest.mark.parametrize("format", ["f32", "f16", "bf16", "int8", "int4"])
def test_every_node_of_random_trees_has_the_bits_of_plain_decoding(
    windowed, instruction_set, format
):
    """Batched trees on two threads, against one token at a time on one thread."""
    random = np.random.default_rng(len(format))
    model, plain = load(windowed, format), load(windowed, format, threads=1)
    caches, plain_caches = ([each.new_cache() for _ in range(3)] for each in (model, plain))

    def decode(cache, token):
        logits = plain.forward([Step(cache, Tree.chain([token]), 1)])[0].values[0]
        cache.keep([0])
        return logits

    for index in range(7):
        sizes = random.integers(1, 70, 3)
        trees = [Tree.chain(TOKENS[:n]) if index == 0 else random_tree(random, n) for n in sizes]
        outputs = model.forward([Step(c, t, len(t)) for c, t in zip(caches, trees, strict=True)])
        for own, (tree, logits) in enumerate(zip(trees, outputs, strict=True)):
            for leaf in (*random.integers(0, len(tree), 2), len(tree) - 1):
                fork = plain_caches[own].fork(plain_caches[own].length)
                for node in path_to(tree, leaf):
                    assert (
                        decode(fork, tree.tokens[node]).tobytes() == logits.values[node].tobytes()
                    )
            caches[own].keep(path_to(tree, leaf))
            plain_caches[own] = fork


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
