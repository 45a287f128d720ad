import pytest

import foretell
from foretell import DraftModel, ForetellError
from foretell.core import checks

import tiny
from families import FAMILIES

PAGE = 64 * 3 * 2 * 2 * 16 * 4  # slots, layers, heads, keys and values, padded width, f32


@pytest.mark.parametrize(
    ("backend", "limit"),
    [("native", 10 * PAGE), pytest.param("torch", 14 * PAGE, marks=pytest.mark.slow)],
)
def test_a_small_budget_changes_no_text_and_is_kept(target, draft, backend, limit, monkeypatch):
    prompts = [tiny.random_tokens(20 + 7 * seed, seed) for seed in range(10)]
    options = {"max_tokens": 90, "ignore_eos": True, "logprobs": backend == "native"}
    settings = {"backend": backend, "device": "cpu"}
    with foretell.load(target, draft=None, **settings) as llm:
        expected = [(each.tokens, each.logprobs) for each in llm.generate_many(prompts, **options)]
    with foretell.load(
        target, draft=DraftModel(draft, gamma=3), cache_memory=limit, **settings
    ) as llm:
        model, peaks = llm._model, []
        forward = model.target.model.forward
        monkeypatch.setattr(
            model.target.model,
            "forward",
            lambda steps, taps: (forward(steps), peaks.append(model.engine.budget.used))[0],
        )
        results = llm.generate_many(prompts, **options)
    assert [(each.tokens, each.logprobs) for each in results] == expected
    assert limit / 2 < max(peaks) <= limit


def test_what_can_never_fit_is_refused_at_once(target):
    with foretell.load(target, draft=None, device="cpu", cache_memory=3 * PAGE) as llm:
        with pytest.raises(ForetellError, match=r"need 0\.2 MB.*cache_memory is 0\.1 MB"):
            llm.stream([1] * 200)
        with pytest.raises(ForetellError, match="cache_memory"):
            llm.stream([1], max_tokens=200, ignore_eos=True)
        assert len(llm.generate([1] * 100, max_tokens=93, ignore_eos=True).tokens) == 93


@pytest.mark.parametrize(
    ("family", "settings", "count"),
    [("mistral", {"sliding_window": 256}, 400), ("qwen3_5_text", FAMILIES["qwen3_5_text"], 4)],
    ids=["window", "recurrent"],
)
def test_saved_states_give_way_to_a_request_that_fits_without_them(
    family, settings, count, tmp_path
):
    folder = tiny.save(tiny.model(family, **settings | {"max_position_embeddings": 4096}), tmp_path)
    prompt = tiny.random_tokens(1800)
    options = {"max_tokens": count, "ignore_eos": True, "logprobs": True}
    with foretell.load(folder, draft=None, backend="native", threads=1) as llm:
        expected = llm.generate(prompt, **options)
        llm._model.forget(text=True)
        blank = llm._model.target.model.new_cache()
        llm._model.engine.budget.limit = blank.growth(len(prompt) + count)
        llm.generate([*prompt[:700], 1, 2, 3], max_tokens=1)
        assert llm.generate(prompt, **options).logprobs == expected.logprobs


def test_sizes_as_people_write_them():
    texts = ("4GB", "4 g", "1.5GiB", "512mb", "2048", 7, 4e9)
    expected = [4 * 10**9, 4 * 10**9, 3 << 29, 512 * 10**6, 2048, 7, 4 * 10**9]
    assert [checks.size("size", text) for text in texts] == expected
    for bad in ("", "lots", "-1GB", 0, True, float("nan"), "4XB"):
        with pytest.raises(ForetellError, match="cache_memory must be"):
            foretell.load("nowhere", cache_memory=bad)


def test_a_huge_prompt_is_refused_after_little_tokenizing(tmp_path, monkeypatch):
    folder = tiny.save(tiny.model(max_position_embeddings=100_000), tmp_path)
    with foretell.load(folder, draft=None, device="cpu") as llm:
        tokenizer, sizes = llm._model.tokenizer, []
        encode = tokenizer.encode
        monkeypatch.setattr(
            tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how)
        )
        with pytest.raises(ForetellError, match="maximum context length is 100000"):
            llm.stream("word " * 800_000)
        assert sum(sizes) < 200_000
        llm.stream("word " * 19_990).close()
