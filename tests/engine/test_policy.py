"""The policy's decisions, on a simulated clock that only the fake models advance."""

import itertools

import numpy as np
import pytest

from foretell.core.costs import CostModel
from foretell.drafters.drafter import Drafter
from foretell.drafters.prediction import PredictionDrafter

import fakes
from fakes import (
    CLOCK,
    FakeModel,
    drafting,
    finish,
    generate,
    nearly_scrambled,
    new_generation,
    new_loop,
    scrambled,
)


def seconds_of(result):
    return result.stats.prefill_seconds + result.stats.decode_seconds


def roughly_scrambled(history):
    return scrambled(history) + 0.6 * scrambled(history, salt=1)


def test_trees_fill_the_rows_that_are_free():
    rows = {}
    for free in (4, 24):
        draft = drafting(FakeModel(roughly_scrambled))
        stats = generate(FakeModel(free_rows=free), draft, max_tokens=400).stats
        rows[free] = 1 + stats.drafted / stats.target_passes
        assert stats.tokens_per_second > 16
    assert 3 < rows[4] < 7
    assert 15 < rows[24] < 30


def test_a_costlier_draft_takes_fewer_steps():
    steps = {}
    for seconds in (0.002, 0.03):
        draft = FakeModel(nearly_scrambled)
        target = FakeModel()
        stats = generate(target, drafting(draft, size=seconds / 0.1), max_tokens=300).stats
        steps[seconds] = len(draft.passes) / stats.target_passes
        assert stats.tokens_per_second > 13
    assert steps[0.002] > 1.3 * steps[0.03]


def seconds_of_each(drafters, prompts, max_tokens=96, **settings):
    loop = new_loop(FakeModel(**settings))
    return [seconds_of(finish(loop, new_generation(drafters, p, max_tokens))) for p in prompts]


@pytest.mark.parametrize("prompt_length", [5, 500])
@pytest.mark.parametrize("free_rows", [1, 12])
@pytest.mark.parametrize(("size", "salt"), [(0.05, 7), (0.15, 7), (0.3, 7), (2.5, 0)])
def test_a_useless_draft_leaves_little_regret(size, salt, free_rows, prompt_length):
    prompts = [[first] * prompt_length for first in range(10)]
    draft = FakeModel(lambda history: scrambled(history, salt), free_rows=free_rows)
    plain = seconds_of_each([], prompts, free_rows=free_rows)
    drafted = seconds_of_each([drafting(draft, size=size)], prompts, free_rows=free_rows)
    assert drafted[0] < 1.15 * plain[0]
    assert sum(drafted) < 1.03 * sum(plain)


def test_short_answers_stop_a_draft_from_reading_prompts_that_they_cannot_repay():
    def ending(history):
        return scrambled(history[-3:]) + 99 * np.eye(fakes.SIZE)[0] * (len(history) == 202)

    def seconds(*drafters):
        loop, asked = new_loop(FakeModel(ending, free_rows=4)), {"ends": frozenset([0])}
        prompts = ([1 + turn, *[2] * 199] for turn in range(25))
        results = [finish(loop, new_generation(drafters, p, 500, **asked)) for p in prompts]
        return sum(map(seconds_of, results[15:]))

    assert seconds(drafting(FakeModel(ending, free_rows=4), 0.1)) < 1.01 * seconds()


def test_a_slow_drafter_with_no_model_gets_only_its_share():
    class Slow(Drafter):
        calls = 0

        def extend(self, proposal, floor):
            self.calls += 1
            CLOCK.now += 0.03

    slow, prompts = Slow(), [[first] for first in range(10)]
    assert sum(seconds_of_each([slow], prompts)) < 1.03 * sum(seconds_of_each([], prompts))
    assert slow.calls > 25


def test_a_prediction_is_used_even_where_a_pass_takes_less_than_copying_it():
    class Slow(PredictionDrafter):
        def extend(self, proposal, floor):
            CLOCK.now += 0.3
            super().extend(proposal, floor)

    loop, drafters = new_loop(FakeModel()), [Slow()]
    plain = finish(loop, new_generation(drafters, max_tokens=100))
    predicted = new_generation(drafters, max_tokens=100, prediction=tuple(plain.tokens))
    assert finish(loop, predicted).stats.target_passes < 10


def test_a_useless_draft_cannot_live_on_a_good_ones_savings():
    good, useless = FakeModel(nearly_scrambled), FakeModel(lambda history: scrambled(history, 7))
    alone = generate(FakeModel(), drafting(good, 0.05), max_tokens=400)
    both = generate(FakeModel(), drafting(useless, 0.2), drafting(good, 0.05), max_tokens=400)
    assert useless.passes
    assert seconds_of(both) - seconds_of(alone) < 0.05 * 400 * FakeModel.seconds


@pytest.mark.parametrize(("salt", "is_used"), [(0, True), (7, False)])
def test_a_request_starts_from_what_the_draft_has_shown(salt, is_used):
    draft = FakeModel(lambda history: scrambled(history, salt))
    loop, drafters = new_loop(FakeModel(free_rows=2)), [drafting(draft, 0.1)]
    finish(loop, new_generation(drafters, [0], 100))
    draft.passes.clear()
    finish(loop, new_generation(drafters, [1] * 40, 60))
    assert (len(draft.passes) > 15) == is_used


def test_an_idle_draft_is_tried_again_and_recovers():
    def draft(history):
        return scrambled(history[-3:], salt=7 if history[0] < 2 else 0)

    loop = new_loop(FakeModel(lambda history: scrambled(history[-3:]), free_rows=4))
    drafters = [drafting(FakeModel(draft, free_rows=4), 0.08)]
    generations = [new_generation(drafters, [turn, *[2] * 200], 100) for turn in range(7)]
    gains = [finish(loop, each).stats.tokens_per_pass for each in generations]
    assert gains[1] < 1.1
    assert gains[-1] > 3


@pytest.mark.parametrize("misses", [1, 2, 3, 4])
def test_a_new_draft_is_trusted_past_its_first_misses(misses):
    def target(history):
        return scrambled(history[-3:], salt=len(history) <= 5 + misses)

    drafter = drafting(FakeModel(lambda history: scrambled(history[-3:]), free_rows=4), 0.1)
    result = generate(FakeModel(target, free_rows=2), drafter, prompt=[1] * 5, max_tokens=64)
    assert result.stats.target_passes < 40


def test_costs_are_learned_through_noise_drift_and_stalls():
    def truth(rows, context):
        return 0.08 * max(1, rows / 14) + 1e-5 * context

    random, costs = np.random.default_rng(0), CostModel()
    costs.record(24, [0], 30.0)  # a first pass can include any amount of warming up
    for index in range(500):
        rows, context = int(random.integers(1, 40)), int(random.integers(0, 3000))
        speed = (1.3 if index < 300 else 1) * (5 if index % 50 == 25 else 1)
        costs.record(rows, [context], truth(rows, context) * speed * random.normal(1, 0.05))
    for rows, context in [(1, 100), (12, 100), (30, 100), (8, 2500)]:
        assert costs.seconds(rows, [context]) == pytest.approx(truth(rows, context), rel=0.12)


def stalling(function, call, seconds):
    """The machine stops once, in the middle of this call of `function`."""
    calls = itertools.count()

    def stalled(*arguments):
        CLOCK.now += seconds * (next(calls) == call)
        return function(*arguments)

    return stalled


@pytest.mark.parametrize("seconds", [0.1, 0.4, 3600])
@pytest.mark.parametrize("call", [0, 1, 3, 60])
@pytest.mark.parametrize("prompt_length", [30, 300])
def test_one_stall_does_not_lock_a_good_draft_out(prompt_length, call, seconds):
    draft = FakeModel(lambda history: nearly_scrambled(history[-3:]))
    draft.forward = stalling(draft.forward, call, seconds)
    target = FakeModel(lambda history: scrambled(history[-3:]))
    result = generate(target, drafting(draft, 0.05), prompt=[1] * prompt_length, max_tokens=300)
    assert result.stats.target_passes < 100


def test_each_of_many_stalls_is_forgiven_a_draft_that_pays_between_them():
    draft = FakeModel(nearly_scrambled)
    for call in range(0, 900, 100):
        draft.forward = stalling(draft.forward, call, 25)
    assert generate(FakeModel(), drafting(draft, 0.05), max_tokens=900).stats.target_passes < 300


def test_a_useless_draft_that_is_slow_for_its_size_is_not_forgiven_for_ever():
    draft = FakeModel(lambda history: scrambled(history, 7))
    drafter = drafting(draft, 0.05)
    draft.seconds = 0.3
    plain, result = (generate(FakeModel(), *each, max_tokens=600) for each in ([], [drafter]))
    assert seconds_of(result) < 1.03 * seconds_of(plain)


@pytest.mark.parametrize(("seconds", "most_passes"), [(0.05, 4), (0.3, 7)])
def test_a_slow_model_does_not_read_its_prompt_in_crumbs(seconds, most_passes):
    target = FakeModel(seconds=seconds, free_rows=24)
    generate(target, prompt=[1] * 300, max_tokens=1)
    assert len(target.passes) <= most_passes
    assert seconds * target.passes[-2] / 24 < 1


def test_a_draft_reads_nothing_before_the_first_token_and_only_a_window_after():
    target, draft = FakeModel(context=9000, free_rows=4), FakeModel(context=9000, free_rows=64)
    loop = fakes.new_loop(target)
    generation = fakes.new_generation([drafting(draft)], [1, 2, 3] * 1700, max_tokens=200)
    while not generation.decoding:
        loop.run_round([generation])
    assert not draft.passes
    assert fakes.finish(loop, generation).stats.drafted
    assert 1000 < max(map(len, draft.texts)) < 2048


@pytest.mark.parametrize("slowness", [1, 1.4])
def test_a_long_prompt_leaves_a_draft_enough_to_outlast_its_first_misses(slowness):
    draft = FakeModel(lambda history: scrambled(history[-3:]), context=2000, free_rows=4)
    drafter = drafting(draft, 0.06)
    draft.seconds *= slowness
    prompt = [1] * 700
    unguessable = range(len(prompt), len(prompt) + 4)

    def late(history):
        return scrambled(history[-3:], salt=len(history) in unguessable)

    result = generate(
        FakeModel(late, context=2000, free_rows=4), drafter, prompt=prompt, max_tokens=64
    )
    assert result.stats.target_passes < 32


@pytest.mark.parametrize("batch", [4, 8])
@pytest.mark.parametrize("guess", [roughly_scrambled, lambda history: scrambled(history, 7)])
def test_a_batch_that_leaves_no_free_rows_loses_only_while_it_learns_their_cost(guess, batch):
    def seconds(*drafters):
        loop, ends = new_loop(FakeModel(free_rows=4)), [CLOCK.now]
        for wave in range(3):
            running = [new_generation(drafters, [wave, own] * 28, 64) for own in range(batch)]
            while running := [each for each in running if not each.finish_reason]:
                loop.run_round(running)
            ends.append(CLOCK.now)
        return np.diff(ends)

    drafted, plain = seconds(drafting(FakeModel(guess, free_rows=4), 0.055)), seconds()
    assert drafted.sum() < 1.05 * plain.sum()
    assert drafted[1:].sum() < 1.01 * plain[1:].sum()


def test_no_draft_is_tried_again_in_a_full_batch():
    draft = FakeModel(lambda history: scrambled(history[-3:], 7), free_rows=4)
    loop, drafters = new_loop(FakeModel(free_rows=4)), [drafting(draft, 0.055)]
    running = [new_generation(drafters, [own] * 5, 400) for own in range(8)]
    for number in range(300):
        loop.run_round(running)
        if number == 100:
            draft.passes.clear()
    assert not draft.passes


def test_chunks_of_prompt_do_not_make_the_rows_of_a_full_batch_look_cheap():
    costs = CostModel()
    trees, chunks = {1: 0.05, 4: 0.06, 6: 0.088, 8: 0.117}, {24: 0.22, 36: 0.33}
    for rows, seconds in [*(trees | chunks).items()] * 5:
        costs.record(rows, [50], seconds)
    slopes = np.diff(costs.curve(6, 20, [50]))
    assert slopes[0] > 0.01
    assert min(slopes) == pytest.approx(slopes[0])
