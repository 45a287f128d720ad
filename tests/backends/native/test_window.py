"""A sliding-window layer keeps only its window."""

import numpy as np
import pytest

import foretell
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny
from families import FULL, SLIDING


def saved(folder, window, layer_types):
    settings = {"sliding_window": window, "layer_types": layer_types, "head_dim": 16}
    return tiny.save(tiny.model("ministral", max_position_embeddings=8192, **settings), folder)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("mixed"), 20, [SLIDING, FULL, SLIDING])


def extend(model, cache, tokens):
    """The last token's logits."""
    for start in range(0, len(tokens), 100):
        tree = Tree.chain(tokens[start : start + 100])
        logits = model.forward([Step(cache, tree, 1)])[0]
        cache.keep(range(len(tree)))
    return logits.values.tobytes()


def test_memory_stops_growing_at_the_window(tmp_path):
    model = tiny.native(saved(tmp_path, 512, [SLIDING] * 3))
    cache, sizes = model.new_cache(), []
    for count in (200, 800, 7000):
        extend(model, cache, tiny.random_tokens(count))
        sizes.append(cache.nbytes)
    assert sizes[0] < sizes[1] == sizes[2]


def test_a_cache_goes_back_exactly_as_far_as_it_says(mixed):
    model, random = tiny.native(mixed), np.random.default_rng(0)
    cache, tokens, shortened = model.new_cache(), [], 0
    for step in range(25):
        more = tiny.random_tokens(int(random.integers(1, 400)), step)
        tokens += more
        assert extend(model, cache, more) == extend(model, model.new_cache(), tokens)
        assert cache.reusable(max(0, len(more) - 64) + len(tokens) - len(more)) >= len(tokens) - 64
        if random.random() < 0.3:
            cache.checkpoint()
        wanted = int(random.integers(len(tokens) // 2, len(tokens) + 1))
        length = cache.reusable(wanted)
        if length < wanted:
            shortened += 1
            for cut in (cache.truncate, cache.fork):
                with pytest.raises(ValueError, match="cannot go back"):
                    cut(wanted)
        if step % 2:
            cache = cache.fork(length)
        cache.truncate(length)
        del tokens[length:]
    assert 0 < shortened < 25


def test_a_next_turn_resumes_at_the_prompts_end_after_a_long_answer(mixed):
    prompt, options = tiny.random_tokens(400), {"ignore_eos": True, "logprobs": True}
    rewritten = [*prompt[:-5], 1, 2, 3]
    with foretell.load(mixed, draft=None, backend="native") as llm:
        cold = llm.generate(rewritten, max_tokens=5, **options)
    with foretell.load(mixed, draft=None, backend="native") as llm:
        llm.generate(prompt, max_tokens=400, **options)
        warm = llm.generate(rewritten, max_tokens=5, **options)
    assert (warm.logprobs, warm.stats.cached_tokens) == (cold.logprobs, 395)


def test_a_long_system_prompt_is_reused_once_two_requests_have_shared_it(mixed):
    system = tiny.random_tokens(400)
    prompts = [[*system, seed, *tiny.random_tokens(400, seed)] for seed in (1, 2, 3, 4, 1)]
    with foretell.load(mixed, draft=None, backend="native") as llm:
        results = [llm.generate(prompt, max_tokens=3, logprobs=True) for prompt in prompts]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 400, 400, 800]
    assert results[-1].logprobs == results[0].logprobs
