"""Both back ends' samplers, against transformers' processors and against each other."""

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare, kstest

from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.model import new_processor
from foretell.backends.torch.logits import TorchLogits, gumbel
from foretell.core.sampling import GREEDY, Sampler, Sampling

CPU = torch.device("cpu")


def both(values):
    values = np.float32(values)[None]
    return NativeLogits(new_processor(1), values), TorchLogits(torch.tensor(values))


def draw_of(sampling, seed=0, choice=0, position=1):
    return Sampler(sampling, seed, choice, [0] * position).draw()


@pytest.mark.parametrize("seed", range(15))
def test_settings_apply_as_in_transformers(instruction_set, seed):
    random = np.random.default_rng(seed)
    values = np.float32(random.normal(0, 3, 1003))
    prompt, output = values.argsort()[-3:].tolist(), values.argsort()[[-1, -5, -5, 0]].tolist()
    sampling = Sampling(
        logit_bias={prompt[0]: -2.0, 7: 5.0},
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        temperature=random.choice([0.3, 1, 4]),
        top_k=int(random.choice([0, 5, 200])),
        top_p=random.choice([0.5, 0.95, 1]),
        min_p=random.choice([0, 0.05]),
    )
    history, expected = torch.tensor([prompt + output]), torch.tensor(values)[None]
    for token, amount in sampling.logit_bias.items():
        expected[0, token] += amount
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(history, expected)
    for token in set(output):
        expected[0, token] -= 0.5 + 0.25 * output.count(token)
    for warper in (
        transformers.TemperatureLogitsWarper(float(sampling.temperature)),
        transformers.TopKLogitsWarper(sampling.top_k or 9999),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        expected = warper(history, expected)

    sampler = Sampler(sampling, seed, 0, prompt)
    for token in output[:2]:
        sampler.append(token)
    draw = sampler.draw(output[2:])
    noisy = (expected + gumbel([draw.key], 1003, CPU))[0].topk(4)
    for logits in both(values):
        assert logits.distribution(0, draw) == pytest.approx(expected.softmax(-1)[0], abs=1e-5)
        assert (
            logits.rank([0], [draw], 4)[0].tokens == noisy.indices[noisy.values.isfinite()].tolist()
        )
        assert logits.logprobs(0, [3]) == pytest.approx(torch.tensor(values).log_softmax(0)[3:4])


def test_temperature_zero_is_greedy_whatever_the_filters_and_a_tie_goes_to_the_lower_id():
    draw = draw_of(Sampling(temperature=0, top_k=3, top_p=0.1, min_p=0.9))
    for logits in both([1, 4, 2, 4, 3]):
        assert [logits.rank([0], [each], 1)[0].tokens for each in (draw, GREEDY)] == [[1], [1]]


def test_top_p_of_zero_keeps_the_best_token():
    for logits in both([1, 4, 2]):
        assert logits.rank([0], [draw_of(Sampling(temperature=9, top_p=0))], 3)[0].tokens == [1]


def test_draws_follow_the_softmax_along_positions_choices_and_seeds():
    chances = np.array([0.5, 0.25, 0.15, 0.07, 0.03])
    logits, sampling = both(np.log(chances))[0], Sampling(temperature=1)
    for varied in ("position", "choice", "seed"):
        draws = [draw_of(sampling, **{varied: index}) for index in range(3000)]
        tokens = np.array([ranking.tokens[0] for ranking in logits.rank([0] * 3000, draws, 1)])
        pairs = np.bincount(5 * tokens[::2] + tokens[1::2], minlength=25)
        assert chisquare(pairs, 1500 * np.outer(chances, chances).ravel()).pvalue > 0.001


def test_noise_over_a_large_vocabulary_never_picks_a_hopeless_token():
    values = np.full(150_000, -26.0)
    values[77] = 0
    logits, sampler = both(values)[0], Sampler(Sampling(temperature=1), 0, 0, [0])
    for _ in range(3000):
        (token,), (score,) = logits.rank([0], [sampler.draw()], 1)[0]
        assert token == 77
        assert np.isfinite(score)
        sampler.append(token)


def test_noise_is_gumbel_finite_and_unrelated_between_neighbours():
    keys = [draw_of(Sampling(), position=position).key for position in range(1, 200)]
    noise = gumbel(keys, 150_000, CPU).numpy()
    assert np.isfinite(noise).all()
    assert kstest(noise[0], "gumbel_r").pvalue > 0.001
    for row, shift in [(0, 1), (1, 0), (1, 1), (1, -1), (1, 4)]:
        assert abs(np.corrcoef(noise[0], np.roll(noise[row], shift))[0, 1]) < 0.01
