"""State that cannot be cut, and experts, under the same-text promise."""

import numpy as np
import pytest
import torch

import foretell
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny
from families import FAMILIES
from trees import path_to, random_tree

RECURRENT = ["granitemoehybrid", "lfm2_moe", "lfm3", "nemotron_h", "qwen3_5_moe_text", "qwen3_next"]


def last_logits(model, tokens):
    return tiny.chain_logits(model, tokens)[-1].tobytes()


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize("threads", [1, 3])
def test_trees_rollbacks_and_forks_in_any_order_give_a_cold_runs_bits(family, threads, tmp_path):
    folder = tiny.save(tiny.model(family, **FAMILIES[family]), tmp_path)
    model, cold = tiny.native(folder, "int8", threads), tiny.native(folder, "int8", 2)
    random, went_back = np.random.default_rng(threads), 0
    sequences = [(model.new_cache(), []) for _ in range(3)]
    for _ in range(25):
        trees = [random_tree(random, int(random.choice([1, 2, 9, 30]))) for _ in sequences]
        steps = [Step(c, tree, len(tree)) for (c, _), tree in zip(sequences, trees, strict=True)]
        for (cache, tokens), tree, logits in zip(
            sequences, trees, model.forward(steps), strict=True
        ):
            leaf = int(random.integers(len(tree)))
            path = path_to(tree, leaf)
            guessed = [tree.tokens[node] for node in path]
            assert logits.values[leaf].tobytes() == last_logits(cold, tokens + guessed)
            accepted = int(random.integers(len(path) + 1))
            cache.keep(path[:accepted])
            tokens += guessed[:accepted]
            if random.random() < 0.4:
                cache.checkpoint()
        cache, tokens = sequences[random.integers(3)]
        length = cache.reusable(int(random.integers(len(tokens) // 2, len(tokens) + 1)))
        went_back += 0 < length < len(tokens)
        sequences[random.integers(3)] = (cache.fork(length), tokens[:length])
    assert went_back


def test_a_next_turn_is_cheap_though_the_template_rewrote_the_answer(tmp_path):
    folder = tiny.save(tiny.model("qwen3_5_text", **FAMILIES["qwen3_5_text"]), tmp_path)
    history = [*tiny.random_tokens(30), tiny.END, *tiny.random_tokens(200, 1), tiny.END]
    rewritten, options = [*history, 1, 9, 9, tiny.END, 5], {"max_tokens": 20, "logprobs": True}
    with foretell.load(folder, draft=None, backend="native") as llm:
        cold = llm.generate(rewritten, **options)
    with foretell.load(folder, draft=None, backend="native") as llm:
        llm.generate([*history, 1, 2, 3], **options)
        warm = llm.generate(rewritten, **options)
    assert (warm.logprobs, warm.stats.cached_tokens) == (cold.logprobs, len(history))


def test_experts_that_tie_in_the_router_are_chosen_alike_in_any_pass(tmp_path, instruction_set):
    built = tiny.model("qwen3_moe", **FAMILIES["qwen3_moe"])
    with torch.no_grad():
        built.model.layers[0].mlp.gate.weight.zero_()  # two experts get every row, and three none
        built.model.layers[2].mlp.gate.weight[1:4] = built.model.layers[2].mlp.gate.weight[0]
    model, tokens = tiny.native(tiny.save(built, tmp_path), "bf16"), tiny.random_tokens(40)
    cache = model.new_cache()
    for token, expected in zip(tokens, tiny.chain_logits(model, tokens), strict=True):
        (logits,) = model.forward([Step(cache, Tree.chain([token]), 1)])
        cache.keep([0])
        assert logits.values.tobytes() == expected.tobytes()
