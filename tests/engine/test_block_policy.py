"""When a block is run and how long it is, on the simulated clock."""

from functools import cache

import pytest

from foretell.core.budget import Budget
from foretell.drafters.block import BlockDrafter
from foretell.drafters.model import LoadedDraft

from fakes import SIZE, FakeModel, finish, generate, new_generation, new_loop, outcome, scrambled

MASK = SIZE


_scrambled = cache(scrambled)


def by_place(history, salt=0):
    """A language in which a slot can know its token without those before it."""
    return _scrambled((history[0], len(history)), salt)


def guessing(known, blur=0.3):
    """A draft whose first `known` slots are nearly right, and whose others are useless."""

    def logits(history):
        is_known = history.count(MASK) < known
        own = by_place(history) + blur * by_place(history, 1) if is_known else by_place(history, 7)
        return [*own, -99]

    return FakeModel(logits, SIZE + 1)


def blocks(model, size=0.05, free_rows=16, **settings):
    model.seconds, model.free_rows = 0.1 * size, free_rows
    return BlockDrafter(
        LoadedDraft(model, size, 0, Budget(), mask_token=MASK, slots=12), **settings
    )


def seconds_of(result):
    return result.stats.prefill_seconds + result.stats.decode_seconds


@pytest.mark.parametrize("gamma", [None, 1, 5, 20])
def test_a_round_takes_one_pass_of_the_draft(gamma):
    draft, settings = guessing(99), {"max_tokens": 100, "logprobs": True}
    result = generate(FakeModel(by_place), blocks(draft, gamma=gamma), **settings)
    assert outcome(result) == outcome(generate(FakeModel(by_place), **settings))
    assert 0 < result.stats.accepted < result.stats.drafted
    assert len(draft.passes) <= result.stats.target_passes + 1
    assert result.stats.tokens_per_pass > (1.5 if gamma == 1 else 2.5)
    assert not gamma or len(result.stats.offered_by_depth) <= gamma


def test_a_block_is_shortened_to_the_slots_that_pay():
    rows = {}
    for known in (2, 99):
        draft = guessing(known, blur=0.1)
        stats = generate(FakeModel(by_place), blocks(draft, 0.1, 1), max_tokens=500).stats
        masks = [count - stats.tokens_per_pass for count in draft.passes[-40:]]
        rows[known] = sum(masks) / len(masks)
    assert rows[2] < 3.5
    assert rows[99] > 5


def test_a_block_stays_within_the_drafts_context():
    draft = guessing(99)
    draft.context = 40  # the fake model asserts it
    result = generate(FakeModel(by_place), blocks(draft, gamma=12), max_tokens=100)
    assert result.tokens == generate(FakeModel(by_place), max_tokens=100).tokens
    assert result.stats.drafted > 4 * result.stats.target_passes


@pytest.mark.parametrize(
    ("size", "known", "free_rows"), [(0.05, 0, 16), (0.3, 0, 4), (0.3, 0, 16), (2.5, 99, 16)]
)
def test_a_useless_block_leaves_little_regret(size, known, free_rows):
    loop = new_loop(FakeModel(by_place, free_rows=free_rows))
    drafters = [blocks(guessing(known), size, free_rows)]
    results = [finish(loop, new_generation(drafters, [n] * 5, 96)) for n in range(10)]
    plain = seconds_of(generate(FakeModel(by_place, free_rows=free_rows), max_tokens=96))
    assert seconds_of(results[0]) < 1.15 * plain
    assert sum(map(seconds_of, results)) < 1.03 * 10 * plain


def test_an_idle_block_is_tried_again_and_recovers():
    draft, loop = guessing(0), new_loop(FakeModel(by_place))
    drafters = [blocks(draft, 0.2)]
    useless = finish(loop, new_generation(drafters, [1], 300))
    assert len(draft.passes) < 0.2 * useless.stats.target_passes
    draft.logits_after = guessing(99).logits_after
    finish(loop, new_generation(drafters, [2], 600))
    assert finish(loop, new_generation(drafters, [3], 100)).stats.tokens_per_pass > 3
