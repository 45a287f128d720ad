import gc
import math
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import foretell
from foretell import DraftModel, ForetellError, Lookup
from foretell.backends.native.model import NativeModel
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source

import tiny
from fakes import outcome

PROMPTS = [tiny.TEXT, "a", [{"role": "user", "content": tiny.TEXT * 3}], [5, 6, 7]]
SEEDED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 7}


def test_public_names():
    expected = "AnswerError DraftModel ForetellError LLM Lookup Piece Result Stats load"
    assert sorted(foretell.__all__) == expected.split()


def test_greedy_tokens_are_those_of_transformers(llm, reference):
    prompt = llm.tokenizer.encode(tiny.TEXT)
    assert llm.generate(tiny.TEXT, max_tokens=30).tokens == tiny.reference_tokens(
        reference, prompt, 30
    )


@pytest.mark.parametrize("sampling", [{}, SEEDED])
def test_the_text_depends_on_no_draft_thread_count_batch_or_cache(
    target, draft, instruction_set, sampling
):
    options = {"max_tokens": 40, "top_logprobs": 2, "ignore_eos": True, **sampling}
    with foretell.load(target, weights="bf16", device="cpu", draft=None, threads=1) as plain:
        expected = [outcome(plain.generate(prompt, **options)) for prompt in PROMPTS]
    drafts = ["lookup", draft, DraftModel(draft, gamma=4), Lookup(1, 2)]
    with foretell.load(target, weights="bf16", device="cpu", draft=drafts, threads=2) as llm:
        results = llm.generate_many(PROMPTS, **options)
        again = [llm.generate(prompt, **options) for prompt in PROMPTS for _ in range(2)][1::2]
    assert [*map(outcome, results)] == [*map(outcome, again)] == expected
    assert again[0].stats.cached_tokens == again[0].stats.prompt_tokens - 1
    for result in results:
        tiny.assert_speculated(result)


@pytest.mark.parametrize("sampling", [{}, SEEDED])
def test_a_model_that_drafts_for_itself_is_always_right(llm, sampling):
    draft = DraftModel("self", gamma=5)
    stats = llm.generate("a", max_tokens=31, ignore_eos=True, draft=draft, **sampling).stats
    assert (stats.accepted, stats.drafted, stats.tokens_per_pass) == (25, 25, 6)


def test_a_quantized_copy_drafts_for_the_target(llm):
    result = llm.generate("a", max_tokens=40, draft=DraftModel("self", weights="int4", gamma=3))
    assert result.tokens == llm.generate("a", max_tokens=40).tokens
    tiny.assert_speculated(result)


def test_a_sliding_window_shorter_than_the_draft(tmp_path):
    built = tiny.model("mistral", sliding_window=8, head_dim=16)
    draft = DraftModel(tiny.save(tiny.blurred(built, 0.04), tmp_path / "draft"), gamma=12)
    with foretell.load(tiny.save(built, tmp_path / "target"), draft=draft) as llm:
        result = llm.generate([5, 6, 7], max_tokens=50)
    assert result.tokens == tiny.reference_tokens(built, [5, 6, 7], 50)
    tiny.assert_speculated(result)


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def text(seed):
        return tuple(llm.generate("a", max_tokens=20, temperature=1, seed=seed).tokens)

    assert len({text(seed) for seed in (1, 2, 1, None, None, 1)}) == 4


def test_pieces_join_to_the_result(llm, draft):
    options = {"max_tokens": 60, "draft": DraftModel(draft, gamma=3), "logprobs": True}
    *pieces, last = llm.stream(tiny.TEXT, **options)
    assert [piece.result for piece in pieces] == [None] * len(pieces)
    assert "".join(piece.text for piece in (*pieces, last)) == last.result.text
    assert [token for piece in (*pieces, last) for token in piece.tokens] == last.result.tokens
    assert outcome(last.result) == outcome(llm.generate(tiny.TEXT, **options))


def test_a_chat_has_one_start_token_and_takes_template_variables(llm):
    chat = [{"role": "user", "content": "hi"}]
    result = llm.generate(chat, max_tokens=8, chat_template_kwargs={"speaker": "bot"})
    tokens = llm.tokenizer.encode("[user]hi[bot]")
    assert tokens.count(tiny.START) == 1
    assert result.stats.prompt_tokens == len(tokens)
    assert result.tokens == llm.generate(tokens, max_tokens=8).tokens


def test_the_generation_config_supplies_defaults_and_end_tokens(llm, target, tmp_path):
    folder = Path(shutil.copytree(target, tmp_path / "model"))
    greedy = llm.generate("a", max_tokens=9).tokens
    config = folder / "generation_config.json"
    tiny.edit_json(config, temperature=0.7, top_k=9, eos_token_id=[tiny.END, greedy[4]])
    stopped = foretell.load(folder).generate("a", max_tokens=9)
    assert (stopped.tokens, stopped.finish_reason) == (
        greedy[: greedy.index(greedy[4]) + 1],
        "stop",
    )
    tiny.edit_json(config, do_sample=True)
    options = {"max_tokens": 20, "seed": 1, "ignore_eos": True}
    expected = llm.generate("a", temperature=0.7, top_k=9, **options).tokens
    assert foretell.load(folder).generate("a", **options).tokens == expected


def test_generation_runs_to_the_end_of_the_context(target):
    with foretell.load(target, max_context=20, draft=DraftModel("self", gamma=8)) as llm:
        for max_tokens in (None, 999):
            result = llm.generate([1] * 16, max_tokens=max_tokens, ignore_eos=True)
            assert (len(result.tokens), result.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1] * 600, "512 tokens.*600"),
        ("x" * 10**7, "512 tokens.*10000000 characters"),
        ([tiny.VOCAB], "token id"),
        ([-1], "token id"),
        (["a", "b"], "token id"),
        (None, "the prompt must be"),
        ("\ud800", "Unicode"),
        ([{"content": "x"}], "role"),
        ([{"role": "user"}], "content"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt(llm, prompt, message):
    with pytest.raises(ForetellError, match=message):
        llm.stream(prompt)


@pytest.mark.parametrize(
    "setting",
    [
        {"max_tokens": 0}, {"max_tokens": 1.5}, {"temperature": -1}, {"temperature": math.nan},
        {"top_k": -1}, {"top_p": 1.1}, {"min_p": "0.1"}, {"seed": 2**64}, {"stop": [""]},
        {"repetition_penalty": 0}, {"presence_penalty": 3}, {"frequency_penalty": math.inf},
        {"logit_bias": {9999: 1}}, {"logit_bias": [1]}, {"top_logprobs": -1}, {"verify": "x"},
        {"prediction": 5}, {"draft": 5}, {"chat_template_kwargs": "x"},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_named(llm, setting):
    with pytest.raises(ForetellError, match=next(iter(setting))):
        llm.generate("a", **setting)


@pytest.mark.parametrize(
    "setting",
    [{"weights": "int3"}, {"backend": "x"}, {"threads": 0}, {"max_context": 9999}, {"device": "x"}],
    ids=str,
)
def test_a_bad_load_setting_is_named(target, setting):
    with pytest.raises(ForetellError, match=next(iter(setting))):
        foretell.load(target, **setting)


@pytest.mark.parametrize(
    "layers", [{"exit_layer": 4}, {"skip_layers": [3]}, {"skip_layers": range(3)}]
)
def test_layers_that_the_model_lacks(llm, layers):
    with pytest.raises(ForetellError, match="layer"):
        llm.generate("a", draft=DraftModel("self", **layers))


def test_an_unknown_option_is_not_dropped(llm):
    with pytest.raises(TypeError, match="max_new_tokens"):
        llm.generate("a", max_new_tokens=5)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("sampling", [{}, SEEDED])
@pytest.mark.slow
def test_a_draft_with_another_tokenizer_of_equal_size(llm, reference, tmp_path, backend, sampling):
    other = tiny.save_mirrored(reference, tmp_path)
    draft = DraftModel(other, gamma=3, weights="f32", backend=backend, device="cpu")
    options = {"max_tokens": 40, "logit_bias": dict.fromkeys(range(256, 272), -100), **sampling}
    for prompt in [*PROMPTS[:-1], [tiny.START, 5, 6, 7]]:
        result = llm.generate(prompt, draft=draft, trace=True, **options)
        assert result.tokens == llm.generate(prompt, **options).tokens
        assert result.stats.acceptance_rate > (0.1 if sampling else 0.7)


def test_auto_takes_the_first_draft_that_can_be_had(target, draft, tmp_path, monkeypatch, caplog):
    def choice(*names):
        models = [Candidate(name, 1e6) for name in names]
        monkeypatch.setattr(Source, "draft_candidates", lambda _: models)
        return foretell.load(target).draft

    assert foretell.load(target).draft == "lookup"
    assert choice(str(tmp_path), draft) == f"{draft}+lookup"
    assert f"Drafting without {tmp_path}" in caplog.text
    assert choice(str(tmp_path)) == "lookup"


def test_closing_frees_the_drafts_weights_at_once(target, draft):
    with foretell.load(target, draft=draft) as llm:
        llm.generate("a", max_tokens=5)
        model = weakref.ref(llm._model.registry.loaded(DraftModel(draft)).model)
    assert model() is None


def test_the_drafters_made_for_one_call_are_freed(llm, draft):
    def run(gamma):
        llm.generate("a", max_tokens=3, draft=DraftModel(draft, gamma=gamma))
        return weakref.ref(llm._model.registry.drafters((DraftModel(draft, gamma=gamma),))[-1])

    drafters = [run(gamma) for gamma in range(1, 60)]
    gc.collect()
    assert sum(drafter() is not None for drafter in drafters) <= 16


def test_calls_from_several_threads(llm, draft):
    def run(seed):
        small = DraftModel(draft, gamma=1 + seed % 2)
        return llm.generate("a", max_tokens=30, temperature=1, seed=seed, draft=small).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(12))) == list(map(run, range(12)))


def test_an_abandoned_stream_leaves_it_usable(llm):
    expected = llm.generate("a", max_tokens=20).tokens
    held = llm.stream("b", ignore_eos=True)
    next(held), next(llm.stream("c", ignore_eos=True))
    assert llm.generate("a", max_tokens=20).tokens == expected
    assert next(held).result is None


@pytest.fixture
def _interruptible():
    """A shell's background job starts with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_during_a_long_prompt_returns_before_the_pass_does(llm, monkeypatch):
    prompt, forward, returned, passes = [1] * 500, NativeModel.forward, threading.Event(), []

    def interrupted(model, steps, taps):
        passes.append(steps)
        # CPython misses a signal that lands just as a thread starts to wait, so it is sent again.
        for _ in range(5):
            if not returned.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                returned.wait(3)
        assert returned.is_set()
        return forward(model, steps)

    monkeypatch.setattr(NativeModel, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt)
    returned.set()
    assert len(llm.generate("a", max_tokens=2).tokens) == 2
    assert len(passes) == 3  # the rest of the long prompt never ran


def test_a_closed_model_says_so(llm):
    llm.close()
    with pytest.raises(ForetellError, match="closed"):
        llm.generate("a")


def test_a_notebook_shows_tinted_text_and_never_markup(llm):
    (less,) = llm.tokenizer.encode("<", add_special_tokens=False)
    options = {"logit_bias": {less: 100}, "max_tokens": 8, "draft": Lookup(1, 2)}
    page = llm.generate("a", trace=True, **options)._repr_html_()
    assert page.count("&lt;") == 8
    assert 'title="lookup"' in page
