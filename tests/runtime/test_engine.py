"""Two real models in one engine."""

import weakref

import pytest

import foretell
from foretell import LLM, DraftModel, ForetellError
from foretell.runtime.engine import Engine
from foretell.settings.spec import EngineConfig, ModelSpec

import tiny
from fakes import outcome

PAGE = 64 * 3 * 2 * 2 * 16 * 4  # slots, layers, heads, keys and values, padded width, f32
PROMPTS = [tiny.random_tokens(20 + 9 * seed, seed) for seed in range(5)]
OPTIONS = {"max_tokens": 70, "ignore_eos": True, "logprobs": True, "temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save(tiny.model("qwen2"), tmp_path_factory.mktemp("other"))


@pytest.mark.parametrize("limit", [None, 7 * PAGE], ids=["roomy", "under pressure"])
def test_two_models_answer_at_once_under_one_budget(target, draft, other, limit):
    expected = []
    for folder in (target, other):
        with foretell.load(folder, draft=None, device="cpu") as llm:
            expected += [outcome(llm.generate(prompt, **OPTIONS)) for prompt in PROMPTS]
    with Engine(EngineConfig(cache_memory=limit)) as engine:
        first = engine.load(ModelSpec(target, draft=DraftModel(draft, gamma=3), device="cpu"))
        second = engine.load(ModelSpec(other, draft="lookup", device="cpu"))
        assert first.target.model.weights.processor is second.target.model.weights.processor
        speakers, peaks = [], []

        def watch(job):
            speakers.append(job.queue)
            peaks.append(engine.budget.used)

        asked = [(m, m.request(prompt, OPTIONS)) for prompt in PROMPTS for m in (first, second)]
        with engine.scheduler.between_rounds():
            jobs = [model.submit([request], notify=watch)[0] for model, request in asked]
        results = [job.result() for job in (*jobs[::2], *jobs[1::2])]
    assert [*map(outcome, results)] == expected
    assert set(speakers[:10]) == {first.queue, second.queue}
    preemptions = [model.queue.loop.caches.preemptions for model in (first, second)]
    if limit:
        assert all(preemptions)
        assert limit / 2 < max(peaks) <= limit
    else:  # under pressure, a draft's cache is the first to go
        assert not any(preemptions)
        tiny.assert_speculated(results[0])


def test_a_model_that_is_closed_or_fails_to_load_leaves_nothing_behind(target, draft, other):
    with Engine() as engine:
        kept = LLM(engine.load(ModelSpec(other, draft=None, device="cpu")))
        expected, used = kept.generate("a", max_tokens=9).tokens, engine.budget.used
        with LLM(engine.load(ModelSpec(target, draft=draft, device="cpu"))) as llm:
            llm.generate("a", max_tokens=9)
            weights = weakref.ref(llm._model.target.model)
            assert engine.budget.used > used
        with pytest.raises(ForetellError, match="layer"):
            engine.load(ModelSpec(target, draft=[draft, DraftModel("self", exit_layer=9)]))
        assert (weights(), engine.budget.used, len(engine.scheduler.queues)) == (None, used, 1)
        assert kept.generate("a", max_tokens=9).tokens == expected
