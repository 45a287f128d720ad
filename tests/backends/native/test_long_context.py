"""Attention over several spans of positions, and keys and values in 8 bits."""

import numpy as np
import pytest

import foretell
from foretell import DraftModel, ForetellError
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny
from families import FULL, SLIDING
from trees import check_trees, path_to, random_tree

TOKENS = tiny.random_tokens(2100)


@pytest.fixture(scope="module", params=[9, 1100])
def long(request, tmp_path_factory):
    settings = {"sliding_window": request.param, "layer_types": [SLIDING, FULL], "head_dim": 16}
    built = tiny.model("ministral", max_position_embeddings=4096, num_hidden_layers=2, **settings)
    return built, tiny.save(built, tmp_path_factory.mktemp("long"))


def test_logits_agree_with_transformers_across_spans(long, instruction_set):
    logits = tiny.chain_logits(tiny.native(long[1]), TOKENS)
    assert np.abs(logits - tiny.reference_logits(long[0], TOKENS)).max() < 2e-4


@pytest.mark.parametrize("cache", ["f16", "int8"])
@pytest.mark.parametrize("length", [1020, 2040])
def test_a_tree_across_a_spans_edge_has_the_bits_of_a_prompt(long, instruction_set, cache, length):
    """With five threads each span is a task, and in a prompt one task takes them all."""
    model, whole = (tiny.native(long[1], "bf16", threads, cache=cache) for threads in (5, 1))
    own, tree = model.new_cache(), random_tree(np.random.default_rng(3), 60)
    model.forward([Step(own, Tree.chain(TOKENS[:length]), 0)])
    own.keep(range(length))
    (logits,) = model.forward([Step(own, tree, len(tree))])
    path = max((path_to(tree, node) for node in range(len(tree))), key=len)
    own.keep(path)
    (after,) = model.forward([Step(own, Tree.chain([7]), 1)])
    expected = tiny.chain_logits(whole, [*TOKENS[:length], *(tree.tokens[n] for n in path), 7])
    assert length % 1024 + len(path) > 1024
    assert np.vstack([logits.values[path], after.values]).tobytes() == expected[length:].tobytes()


def test_an_int8_cache_is_close_and_smaller(target, reference, instruction_set):
    narrow, usual = (tiny.native(target, cache=cache) for cache in ("int8", "f16"))
    expected = tiny.reference_logits(reference, TOKENS[:200])
    error = np.linalg.norm(tiny.chain_logits(narrow, TOKENS[:200]) - expected)
    assert 0.002 < error / np.linalg.norm(expected) < 0.03
    assert narrow.new_cache().growth(200) < 0.65 * usual.new_cache().growth(200)
    check_trees(narrow, tiny.native(target, threads=1, cache="int8"), 0, 3)


def test_an_int8_cache_keeps_its_text_under_drafts(target, draft):
    with foretell.load(target, cache="int8", draft=DraftModel(draft, gamma=3)) as llm:
        drafted = llm.generate(tiny.TEXT, max_tokens=30, logprobs=True)
        plain = llm.generate(tiny.TEXT, max_tokens=30, logprobs=True, draft=None)
    assert drafted.logprobs == plain.logprobs
    tiny.assert_speculated(drafted)
    with pytest.raises(ForetellError, match="cache needs the native back end"):
        foretell.load(target, cache="int8", backend="torch")
