"""A draft's short output layer."""

import numpy as np
import pytest

import foretell
from foretell import DraftModel
from foretell.backends.native.model import NativeModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.drafters import shortlist
from foretell.drafters.shortlist import Shortlist
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import fakes
import tiny

SIZE = 150_000


def zipf(first, count, seed):
    """Ids from `first` on, as common as a language's words are."""
    chances = 1 / np.arange(1, count + 1)
    return first + np.random.default_rng(seed).choice(count, 1500, p=chances / chances.sum())


def coverage(prompt, answer):
    """The share of the answer that was listed when it came, and of the vocabulary."""
    listed, hits, sizes = Shortlist(SIZE), [], []
    listed.add(prompt)
    for token in answer:
        hits.append(listed.mask[token]), sizes.append(listed.mask.mean())
        listed.add([token])
    return np.mean(hits), np.mean(sizes)


def test_it_is_short_for_the_language_that_the_tokenizer_puts_first():
    covered, size = coverage(zipf(0, 100_000, 0)[:200], zipf(0, 100_000, 1)[:300])
    assert covered > 0.9
    assert size < 0.4


def test_it_follows_an_answer_into_a_script_whose_tokens_come_late():
    covered, _ = coverage(zipf(0, 100_000, 0)[:200], zipf(100_000, 25_000, 1)[:300])
    assert covered > 0.95


def test_the_texts_own_tokens_are_always_on_it():
    listed = Shortlist(SIZE)
    listed.add([SIZE - 1, SIZE + 5, *range(1000)])
    assert listed.mask[SIZE - 1]
    assert not listed.mask[SIZE - 2]


@pytest.mark.parametrize("weights", ["f32", "q4"])
def test_listed_tokens_keep_their_logits_and_the_rest_are_not_read(target, weights):
    model = Target.load(ModelSpec(target, weights=weights, backend="native")).model
    masks = np.zeros((2, model.vocab_size), np.bool_)
    masks[0, 3], masks[1, -1] = True, True

    def logits(*shortlists):
        steps = [Step(model.new_cache(), Tree.chain([5, 6, 7]), 2, each) for each in shortlists]
        return np.vstack([each.values for each in model.forward(steps)])

    whole, short, wanted = logits(None, None), logits(*masks), masks.any(0)
    assert np.array_equal(short[:, wanted], whole[:, wanted])
    assert np.isinf(short[:, 64:128]).all()
    assert np.array_equal(logits(masks[0], None), whole)


def test_a_draft_guesses_from_it_and_the_text_is_the_same(target, monkeypatch):
    masks, forward = [], NativeModel.forward

    def spy(model, steps, taps=()):
        masks.extend(step.shortlist for step in steps if step.shortlist is not None)
        fakes.CLOCK.now += 0.3 if model is llm._model.target.model else 1e-4
        return forward(model, steps, taps)

    monkeypatch.setattr(NativeModel, "forward", spy)
    monkeypatch.setattr(shortlist, "LEAST_IDS", 1)
    monkeypatch.setattr(shortlist, "COVERED", 0.5)
    options = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
    with foretell.load(target, draft="self", backend="native") as llm:
        llm._model.registry.loaded(DraftModel("self")).size = 1e-3  # as its passes will cost
        drafted, plain = (llm.generate([5, 6, 7], **options | d) for d in ({}, {"draft": None}))
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert not any(mask.all() for mask in masks)
    tiny.assert_speculated(drafted)
