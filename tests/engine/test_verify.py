from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare

from foretell.core.errors import ForetellError
from foretell.core.sampling import Sampling
from foretell.drafters.proposal import Sampled
from foretell.engine import verify

from fakes import FakeModel, Scripted, drafting, finish, generate, new_generation, new_loop

TARGET = (0.4, 0.6)


def constant(*chances):
    return FakeModel(lambda history: np.log(chances), vocab_size=len(chances))


def wavering():
    """Sure of itself after a 0 and unsure after a 1, so a gate on the drawn token would show."""
    return FakeModel(lambda h: np.log((0.7, 0.3) if h[-1] == 0 else (0.55, 0.45)), vocab_size=2)


DRAFTERS = {
    "sampled": lambda: [drafting(constant(0.7, 0.3), gamma=3)],
    "gated": lambda: [drafting(wavering(), gamma=3, confidence=0.6)],
    "greedy": lambda: [Scripted([0] * 9999, "rrr")],
    "merged": lambda: [Scripted([1] * 9999, "rr"), drafting(constant(0.7, 0.3), gamma=2)],
}


def fit_of_pairs(drafters, *, rejection):
    """The p-value for pairs of tokens being independent draws from the target."""
    loop, team, pairs, accepted, drafted = (
        new_loop(constant(*TARGET)),
        drafters,
        Counter(),
        0,
        0,
    )
    for seed in range(40):
        settings = {"sampling": Sampling(temperature=1), "seed": seed, "rejection": rejection}
        result = finish(loop, new_generation(team, [0], 100, vocab_size=2, **settings))
        pairs.update(zip(result.tokens[::2], result.tokens[1::2], strict=True))
        accepted, drafted = accepted + result.stats.accepted, drafted + result.stats.drafted
    assert 0 < accepted < drafted
    cells = list(product(range(2), repeat=2))
    expected = [pairs.total() * TARGET[first] * TARGET[second] for first, second in cells]
    return chisquare([pairs[cell] for cell in cells], expected).pvalue


@pytest.mark.parametrize("rejection", [False, True])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_output_follows_the_target(drafter, rejection):
    assert fit_of_pairs(DRAFTERS[drafter](), rejection=rejection) > 0.005


def test_the_distribution_test_catches_resampling_from_the_target(monkeypatch):
    random = np.random.default_rng(0)

    def biased(target, sampled, uniform):
        if uniform < target[sampled.token] / sampled.distribution[sampled.token]:
            return sampled.token
        return int(random.random() < target[1])

    monkeypatch.setattr(verify, "ratio_test", biased)
    assert fit_of_pairs(DRAFTERS["sampled"](), rejection=True) < 1e-6


def test_the_ratio_test_accepts_as_often_as_the_distributions_overlap():
    settings = {"sampling": Sampling(temperature=1), "rejection": True, "prompt": [0]}
    draft = drafting(constant(0.5, 0.4, 0.1), gamma=1)
    stats = generate(constant(0.2, 0.3, 0.5), draft, max_tokens=990, **settings).stats
    assert stats.acceptance_rate == pytest.approx(0.6, abs=0.05)


def test_the_residual_is_the_part_of_the_target_that_the_draft_lacks():
    target, draft = np.float32([0.1, 0.5, 0.4]), np.float32([0.5, 0.2, 0.3])
    uniforms = (np.arange(1000) + 0.5) / 1000
    tokens = Counter(verify.ratio_test(target, Sampled(0, draft), u) for u in uniforms)
    assert tokens == {0: 200, 1: 600, 2: 200}


@pytest.mark.parametrize("uniform", [0, 0.5, 1 - 2**-53])
def test_equal_distributions_accept_and_a_filtered_token_is_rejected(uniform):
    even = np.float32([0.5, 0.5, 0])
    assert verify.ratio_test(even, Sampled(1, even), uniform) == 1
    assert verify.ratio_test(np.float32([0, 1, 0]), Sampled(0, even), uniform) == 1
    assert verify.ratio_test(even, Sampled(0, even * 1.0001), uniform) in (0, 1)


def test_logits_that_are_not_numbers_are_reported():
    with pytest.raises(ForetellError, match="not numbers"):
        generate(FakeModel(lambda history: np.full(26, np.nan)))
