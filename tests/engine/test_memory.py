"""The budget and shared prompts. A fake cache takes one byte for each token."""

import numpy as np
import pytest

from foretell.core.budget import Budget
from foretell.core.errors import UnavailableError
from foretell.core.sampling import Sampling
from foretell.engine import batching

from fakes import (
    SIZE,
    FakeModel,
    drafting,
    finish,
    generate,
    nearly_scrambled,
    new_generation,
    new_loop,
    new_request,
    new_scheduler,
    outcome,
)

SAMPLED = {"sampling": Sampling(temperature=1), "logprobs": True}


def run_all(submit, requests):
    return [job.result() for job in submit(requests)]


@pytest.mark.parametrize("limit", [130, 400, 900])
def test_requests_that_fit_only_in_turn_keep_their_text_and_the_budget(limit):
    random, budget, peaks = np.random.default_rng(limit), Budget(limit), []
    target, draft = FakeModel(), FakeModel(nearly_scrambled)
    forward = target.forward
    target.forward = lambda steps, taps: (forward(steps), peaks.append(budget.used))[0]
    drafters = [drafting(draft, budget=budget, gamma=3)]
    scheduler, submit = new_scheduler(new_loop(target, budget, prefix_bytes=10**6), 16)
    asks = [
        {"prompt": random.integers(0, SIZE, random.integers(1, 60)).tolist(), "seed": seed}
        | {"max_tokens": 70, **SAMPLED}
        for seed in range(24)
    ]
    results = run_all(submit, [new_request(drafters, **ask) for ask in asks])
    assert [*map(outcome, results)] == [outcome(generate(FakeModel(), **ask)) for ask in asks]
    assert 0.9 * limit < max(peaks) <= limit
    assert scheduler.queues[0].loop.caches.preemptions
    assert limit < 400 or sum(result.stats.accepted for result in results)


def test_prefixes_go_first_then_drafts_and_then_the_newest_request():
    budget, draft = Budget(420), FakeModel(nearly_scrambled)
    loop = new_loop(FakeModel(), budget, prefix_bytes=1000)
    finish(loop, new_generation([], [9] * 50, 1))
    older = new_generation([drafting(draft, budget=budget, gamma=1)], [1] * 10, 400)
    newer = new_generation([], [2] * 10, 400)
    states = {}
    while not draft.cache_bytes:
        loop.run_round([older, newer])
    while not loop.caches.preemptions:
        loop.run_round([older, newer])
        states[bool(loop.caches.prefixes.nbytes), bool(draft.cache_bytes)] = True
    assert list(states)[:3] == [(True, True), (False, True), (False, False)]
    lengths = [len(each.sequence.tokens) for each in (older, newer)]
    loop.run_round([older, newer])
    assert [len(each.sequence.tokens) for each in (older, newer)] == [lengths[0] + 1, lengths[1]]


@pytest.mark.parametrize("limit", [60, 61])  # which of the two runs short
def test_a_newer_request_never_takes_the_memory_of_an_older(limit):
    loop = new_loop(target := FakeModel(), Budget(limit))
    older, newer = (new_generation([], [token] * 10, 45) for token in (1, 2))
    while len(older.sequence.tokens) < 54:
        loop.run_round([older, newer])
    assert len(newer.sequence.tokens) < 40
    # No token ran twice, so the older request was never set aside.
    assert sum(target.passes) == len(older.sequence.tokens) + len(newer.sequence.tokens) - 2


def test_an_answer_that_outgrows_the_budget_fails_alone_with_both_numbers():
    _, submit = new_scheduler(new_loop(FakeModel(), Budget(50)), 4)
    long, short = submit([new_request([], [1], 90), new_request([], [2], 40)])
    with pytest.raises(UnavailableError, match=r"need 51 bytes.*cache_memory is 50 bytes"):
        long.result()
    assert len(short.result().tokens) == 40


def test_a_paused_stream_gives_up_its_memory_and_goes_on_later():
    _, submit = new_scheduler(new_loop(FakeModel(), Budget(80)), 4)
    (paused,) = submit([new_request([], [1] * 50, 20)], lead=1)
    run_all(submit, [new_request([], [2] * 50, 20)])
    expected = generate(FakeModel(), prompt=[1] * 50, max_tokens=20)
    assert outcome(paused.result()) == outcome(expected)


def test_memory_that_other_programs_have_taken_counts_too():
    target = FakeModel()
    target.free_memory = lambda: (128 << 20) + 100 - target.cache_bytes
    loop = new_loop(target, prefix_bytes=10**6)
    for token in range(8):
        finish(loop, new_generation([], [token] * 40, 1))
    assert loop.caches.prefixes.nbytes == 80


def test_a_refused_allocation_drops_the_prefixes_and_fails_nobody():
    target = FakeModel()
    forward = target.forward

    def short_of_memory(steps, taps):
        if target.cache_bytes > 100:
            raise MemoryError
        return forward(steps)

    target.forward = short_of_memory
    _, submit = new_scheduler(new_loop(target, prefix_bytes=10**6), 4)
    results = run_all(submit, [new_request([], [token] * 30, 30) for token in range(12)])
    assert [len(result.tokens) for result in results] == [30] * 12


@pytest.mark.parametrize("own", [0, 7], ids=["choices", "common prefix"])
def test_a_prompt_is_read_once_by_the_target_and_by_the_draft(own):
    target, draft = FakeModel(), FakeModel(nearly_scrambled)
    drafters = [drafting(draft, gamma=2)]
    asks = [
        {"prompt": [3] * 500 + [choice] * own, "choice": choice, "max_tokens": 5, **SAMPLED}
        for choice in range(8)
    ]
    _, submit = new_scheduler(new_loop(target), 16)
    results = run_all(submit, [new_request(drafters, **ask) for ask in asks])
    assert [*map(outcome, results)] == [outcome(generate(FakeModel(), **ask)) for ask in asks]
    assert max(sum(target.passes), sum(draft.passes)) < 800
    assert len({tuple(result.tokens) for result in results}) > 4  # each has noise of its own


@pytest.mark.parametrize("length", [100, 107, 120])
def test_choices_get_their_first_tokens_from_one_pass_however_small_the_chunks(length, monkeypatch):
    monkeypatch.setattr(batching, "_chunk_rows", lambda *_: 12)
    target = FakeModel()
    choices = [new_request([], [3] * length, 1, choice=choice) for choice in range(8)]
    run_all(new_scheduler(new_loop(target), 16)[1], choices)
    assert (sum(target.passes), target.passes[-1]) == (length + 7, 8)
