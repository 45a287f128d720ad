"""A generation config is obeyed as transformers obeys it, or refused by name."""

import shutil

import pytest

import foretell
from foretell import DraftModel, ForetellError

import tiny

PROMPT = tiny.random_tokens(12)


@pytest.fixture
def configured(target, tmp_path):
    def load(backend="native", **settings):
        shutil.copytree(target, tmp_path, dirs_exist_ok=True)
        tiny.edit_json(tmp_path / "generation_config.json", **settings)
        return foretell.load(tmp_path, draft=None, backend=backend, device="cpu")

    return load


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    "settings_for",
    [
        lambda free: {"suppress_tokens": [free[0], free[9]]},
        lambda free: {"begin_suppress_tokens": [free[0]]},
        lambda free: {"bad_words_ids": [[PROMPT[-1], free[0]], free[3:6], [free[8]], [tiny.END]]},
        lambda free: {"no_repeat_ngram_size": 1},
        lambda free: {"no_repeat_ngram_size": 2},
    ],
)
def test_bans_give_the_tokens_of_transformers(configured, reference, draft, settings_for, backend):
    free = tiny.reference_tokens(reference, PROMPT, 120)
    settings = settings_for(free)
    expected = tiny.reference_tokens(reference, PROMPT, 120, **settings)
    assert expected != free
    with configured(backend, **settings) as llm:
        result = llm.generate(PROMPT, max_tokens=120, draft=DraftModel(draft, gamma=4))
        echoed = llm.generate(PROMPT, max_tokens=120, draft=DraftModel("self", gamma=6))
    assert result.tokens == echoed.tokens == expected
    tiny.assert_speculated(result)
    assert echoed.stats.accepted == echoed.stats.drafted  # so guesses obey the bans too


def test_stop_strings_end_the_text_beside_the_requests_own(configured, llm):
    options = {"max_tokens": 60, "logit_bias": dict.fromkeys(range(64, 90), 20)}
    free = llm.generate(PROMPT, **options).text
    with configured(stop_strings=[free[20:24]]) as stopping:
        assert stopping.generate(PROMPT, **options).text == free[: free.index(free[20:24])]
        assert stopping.generate(PROMPT, stop=free[:2], **options).text == ""
    with configured(stop_strings="<s>") as stopping:
        assert stopping.generate(PROMPT, logit_bias={tiny.START: 100}).tokens == [tiny.START]


def test_an_old_checkpoint_keeps_its_settings_in_the_config(target, reference, tmp_path):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    banned = tiny.reference_tokens(reference, PROMPT, 1)
    tiny.edit_json(tmp_path / "config.json", suppress_tokens=banned)
    expected = tiny.reference_tokens(reference, PROMPT, 5, suppress_tokens=banned)
    assert foretell.load(tmp_path).generate(PROMPT, max_tokens=5).tokens == expected


def test_a_setting_that_is_not_implemented_is_refused_where_it_would_act(configured, llm):
    expected = llm.generate(PROMPT, max_tokens=5).tokens
    with configured(num_beams=1, min_length=1, sequence_bias=[], typical_p=0.5) as other:
        assert other.generate(PROMPT, max_tokens=5).tokens == expected
        with pytest.raises(ForetellError, match=r"typical_p=0\.5, which is not implemented"):
            other.generate(PROMPT, temperature=1)
    with (
        configured(num_beams=4, min_new_tokens=3) as other,
        pytest.raises(ForetellError, match="min_new_tokens=3 and num_beams=4, which is not"),
    ):
        other.generate(PROMPT)


def test_a_drafts_own_settings_do_not_matter(llm, draft, tmp_path):
    shutil.copytree(draft, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "generation_config.json", num_beams=4)
    result = llm.generate(PROMPT, max_tokens=30, draft=DraftModel(tmp_path, gamma=3))
    assert result.tokens == llm.generate(PROMPT, max_tokens=30).tokens
    tiny.assert_speculated(result)


@pytest.mark.parametrize("setting", ["suppress_tokens", "no_repeat_ngram_size", "stop_strings"])
def test_a_setting_of_the_wrong_type_is_named(configured, setting):
    with pytest.raises(ForetellError, match=setting):
        configured(**{setting: [1.5]})
