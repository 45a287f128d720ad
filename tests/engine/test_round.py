import numpy as np
import pytest

from foretell.core.sampling import Sampling
from foretell.drafters.copying import CopyDrafter
from foretell.drafters.lookup import LookupDrafter

from fakes import (
    SIZE,
    FakeModel,
    Scripted,
    drafting,
    generate,
    nearly_scrambled,
    outcome,
    scrambled,
)

PROMPT = (1, 2, 3)


def both(*patterns, prompt=PROMPT, target=None, **settings):
    """The result with a scripted drafter, having checked it against plain decoding."""
    settings |= {"prompt": prompt, "logprobs": True, "top_logprobs": 2}
    plain = generate(FakeModel(), **settings)
    endless = generate(
        FakeModel(), **settings | {"ends": frozenset(), "stop": (), "max_tokens": 120}
    )
    script = Scripted([*prompt, *endless.tokens], *patterns)
    result = generate(target or FakeModel(), script, **settings)
    assert outcome(result) == outcome(plain)
    return result


def test_plain_decoding_takes_the_best_token_each_time():
    history = list(PROMPT)
    for _ in range(10):
        history.append(int(scrambled(history).argmax()))
    result = generate(FakeModel(), max_tokens=10)
    assert result.tokens == history[3:]
    assert (result.stats.target_passes, result.stats.tokens_per_pass) == (9, 1)
    assert result.stats.acceptance_rate is None


@pytest.mark.parametrize("prompt_length", [1, 2, 50])
@pytest.mark.parametrize("length", [1, 4, 8])
def test_any_prompt_and_draft_length(prompt_length, length):
    prompt = [token % SIZE for token in range(prompt_length)]
    stats = both("r" * length, "r" * (length - 1) + "w", prompt=prompt).stats
    assert 0 < stats.accepted < stats.drafted


def test_a_fully_accepted_draft_earns_one_more_token_and_caches_hold_each_token_once():
    target, draft = FakeModel(), FakeModel()
    result = generate(target, drafting(draft, gamma=4), max_tokens=21)
    assert (result.stats.target_passes, result.stats.accepted, result.stats.drafted) == (4, 16, 16)
    assert target.texts[0] == [*PROMPT, *result.tokens[:-1]]
    assert draft.texts[0] == [*PROMPT, *result.tokens[:-2]]
    assert sum(target.passes) == 23
    assert sum(draft.passes) == 22


def test_a_draft_wrong_at_its_third_token_has_two_accepted():
    stats = both("rrwr", max_tokens=13).stats
    assert (stats.target_passes, stats.accepted) == (4, 8)
    assert stats.offered_by_depth == (4, 4, 3)
    assert stats.accepted_by_depth == (4, 4, 0)


def test_drafts_by_turns_right_empty_half_right_and_wrong():
    stats = both("rrrr", "", "rrww", "wwww", max_tokens=41).stats
    assert (stats.target_passes, stats.accepted) == (16, 24)


def test_an_always_wrong_drafter():
    result = both("wwww", max_tokens=100)
    assert (len(result.tokens), result.stats.accepted) == (100, 0)
    assert result.stats.drafted > 300


@pytest.mark.parametrize("max_tokens", range(1, 11))
def test_the_limit_cuts_a_long_correct_draft(max_tokens):
    result = both("r" * 20, max_tokens=max_tokens)
    assert (len(result.tokens), result.finish_reason) == (max_tokens, "length")


@pytest.mark.parametrize("place", range(8))
def test_an_end_token_inside_an_accepted_run(place):
    tokens = generate(FakeModel()).tokens
    result = both("r" * 10, ends=frozenset({tokens[place], tokens[12]}))
    assert result.finish_reason == "stop"
    assert len(result.text) == len(result.tokens) - 1 <= place
    assert result.stats.accepted == result.stats.drafted == len(result.tokens) - 1


@pytest.mark.parametrize("max_tokens", [5, 6, 7, 30])
def test_a_stop_string_inside_an_accepted_run_and_with_the_limit(max_tokens):
    text = generate(FakeModel()).text
    result = both("r" * 10, stop=(text[3:6],), max_tokens=max_tokens)
    expected = (text[:5], "length") if max_tokens == 5 else (text[:3], "stop")
    assert (result.text, result.finish_reason) == expected


def test_no_position_past_the_limit_is_run():
    assert len(both("r" * 8, target=FakeModel(context=7), max_tokens=4).tokens) == 4


@pytest.mark.parametrize("gamma", [4, None])
def test_a_draft_with_a_shorter_context_slides(gamma):
    def local(history):
        return scrambled(history[-2:])

    draft = FakeModel(local, context=12)
    result = generate(FakeModel(local), drafting(draft, gamma=gamma), max_tokens=60)
    assert result.tokens == generate(FakeModel(local), max_tokens=60).tokens
    assert result.stats.accepted > (30 if gamma else 0)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(repetition_penalty=1.8),
        Sampling(presence_penalty=2, frequency_penalty=0.7),
        Sampling(logit_bias={4: 3, 5: -100}),
        Sampling(temperature=1.5, top_k=6, top_p=0.9, min_p=0.02, frequency_penalty=1),
    ],
)
def test_penalties_count_tokens_accepted_earlier_in_the_round(sampling):
    result = both("rrrrrw", sampling=sampling, max_tokens=60)
    assert result.stats.accepted > 40
    assert result.tokens != generate(FakeModel(), max_tokens=60).tokens
    own = generate(FakeModel(), drafting(FakeModel(), gamma=5), sampling=sampling, max_tokens=60)
    assert own.tokens == result.tokens
    assert own.stats.accepted == own.stats.drafted  # so the draft applied the same settings


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_drafters_gives_plain_text(seed):
    random = np.random.default_rng(seed)
    settings = {
        "prompt": random.integers(0, SIZE, random.integers(1, 60)).tolist(),
        "sampling": Sampling(temperature=random.choice([0, 0.7, 1.5])),
        "seed": seed,
        "max_tokens": 50,
        "logprobs": True,
    }
    draft = FakeModel(nearly_scrambled, takes_trees=seed % 3 > 0)
    drafters = [CopyDrafter(1, 3), LookupDrafter(shared=True), drafting(draft)]
    drafters.append(drafting(FakeModel(nearly_scrambled), gamma=3))
    result = generate(FakeModel(takes_trees=seed % 4 > 0), *drafters, **settings)
    assert outcome(result) == outcome(generate(FakeModel(), **settings))
    assert 0 < result.stats.accepted < result.stats.drafted


@pytest.mark.parametrize("rejection", [False, True])
@pytest.mark.parametrize(("target_size", "draft_size"), [(20, 26), (26, 20)])
def test_output_layers_of_different_sizes(target_size, draft_size, rejection):
    def model(size):
        return FakeModel(
            lambda h: scrambled(h[-1:], size > 20 and h[-1] % 2)[:size], vocab_size=size
        )

    sampling = Sampling(temperature=2, logit_bias={target_size - 1: 1}, repetition_penalty=1.1)
    settings = {"sampling": sampling, "max_tokens": 150}
    draft = drafting(model(draft_size), gamma=4)
    result = generate(model(target_size), draft, rejection=rejection, **settings)
    assert max(result.tokens) == target_size - 1
    assert 0 < result.stats.accepted < result.stats.drafted
    assert rejection or result.tokens == generate(model(target_size), **settings).tokens


def test_the_trace_tells_each_guess_and_the_replacement():
    result = both("rwr", trace=True, max_tokens=7)
    first = result.trace[1]
    assert [guess.verdict for guess in first.guesses] == ["accepted", "rejected", "unreached"]
    assert [guess.parent for guess in first.guesses] == [-1, 0, 1]
    assert first.guesses[0].target_probability == pytest.approx(np.exp(result.logprobs[1]))
    assert [emitted.source for emitted in first.emitted] == ["script", "target"]
    assert "".join(e.text for traced in result.trace for e in traced.emitted) == result.text
