"""A head that is wired wrongly still gives the right text, so its logits are compared."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import foretell
from foretell import DraftModel, ForetellError
from foretell.backends.native.head import NativeHead
from foretell.backends.native.model import NativeModel
from foretell.drafters.model import ModelDrafter
from foretell.drafters.proposal import Proposal
from foretell.runtime.siblings import published_head

import fakes
import families
import heads
import tiny

SPECULATORS = partial(heads.Eagle, original=False)
KINDS = {
    "mtp": heads.Mtp,
    "mtp with experts": partial(heads.Mtp, family="qwen3_5_moe_text"),
    "assistant": heads.Assistant,
    "assistant with clusters": partial(
        heads.Assistant,
        use_ordered_embeddings=True,
        num_centroids=16,
        centroid_intermediate_top_k=5,
    ),
    "eagle": partial(heads.Eagle, original=True),
    "eagle with taps": partial(heads.Eagle, original=True, taps=[1, 6, 4]),
    "speculators": partial(SPECULATORS, norm_before_residual=True),
    "speculators 3.1": partial(SPECULATORS, taps=[5, 0], fc_norm=True, norm_output=True),
    "speculators, whole": partial(SPECULATORS, outputs=tiny.VOCAB, norm_before_fc=True),
}
OPTIONS = {"max_tokens": 14, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module", params=KINDS)
def head(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("head"))


@pytest.fixture(autouse=True)
def guesses(monkeypatch):
    """The tokens, path and logits of each node that a head expands. Passes take set times."""
    seen, vote = [], ModelDrafter._vote

    def spy(drafter, proposal, forecast):
        for path, row in zip(forecast.paths, forecast.rows, strict=True):
            seen.append((list(proposal.sequence.tokens), path, forecast.logits.values[row]))
        vote(drafter, proposal, forecast)

    def timed(forward, seconds):
        def run(*arguments):
            fakes.CLOCK.now += seconds
            return forward(*arguments)

        return run

    monkeypatch.setattr(ModelDrafter, "_vote", spy)
    monkeypatch.setattr(Proposal, "best_guesses", lambda *_: ())  # so a random head stays trusted
    monkeypatch.setattr(NativeModel, "forward", timed(NativeModel.forward, 0.3))
    monkeypatch.setattr(NativeHead, "forward", timed(NativeHead.forward, 1e-4))
    return seen


def check(head, guesses, count=7):
    """Of the deepest, and of some from every stage."""
    chosen = [*guesses[:: -(-len(guesses) // count)], max(guesses, key=lambda each: len(each[1]))]
    for tokens, path, logits in chosen:
        with torch.no_grad():
            np.testing.assert_allclose(logits, head.logits(tokens, path), atol=1e-4, rtol=0)
    assert chosen[-1][1]
    guesses.clear()


@pytest.mark.parametrize("gamma", [3, None], ids=["chain", "tree"])
def test_logits_are_the_references_after_every_kind_of_round(head, guesses, gamma):
    prompt = [*tiny.random_tokens(40), tiny.END, 7, 8]  # it is read in chunks
    draft = [DraftModel(head.draft, weights="f32", gamma=gamma), "lookup"]
    with foretell.load(head.target, draft=draft, backend="native") as llm:
        llm._model.registry.loaded(draft[0]).size = 1e-3  # as its passes will turn out to cost
        for turn in range(2):
            with foretell.load(head.target, draft=None, backend="native") as other:
                plain = other.generate(prompt, **OPTIONS)
            wrong = [token + (at % 5 == 4) for at, token in enumerate(plain.tokens)]
            request = dataclasses.replace(
                llm._model.request(prompt, OPTIONS), prediction=tuple(wrong)
            )
            result = llm._model.submit([request])[0].result()
            assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)
            assert result.stats.cached_tokens >= 41 * turn
            tiny.assert_speculated(result)
            check(head, guesses)
            prompt = [*prompt, *plain.tokens[:6], 9, 9]


def test_the_states_that_a_head_has_cached_serve_one_scope(tmp_path):
    head, prompt = heads.Mtp(tmp_path), tiny.random_tokens(40)
    draft = DraftModel(head.draft, gamma=2)
    with foretell.load(head.target, draft=draft, backend="native") as llm:
        request = dataclasses.replace(llm._model.request(prompt, OPTIONS), scope="owner")
        llm._model.submit([request])[0].result()
        prefixes = llm._model.registry.loaded(draft).prefixes
        assert [prefixes.shared_length(prompt, scope) for scope in ("owner", None)] == [40, 0]


def test_batches_and_pauses_for_memory_change_no_text(head):
    prompts = [tiny.random_tokens(count, count) for count in (1, 2, 60, 61)]
    options = OPTIONS | {"temperature": 1, "seed": 1}
    with foretell.load(head.target, draft=None, backend="native") as llm:
        plain = llm.generate_many(prompts, **options)
        budget = 2 * llm._model.target.model.new_cache().growth(80)
    draft = DraftModel(head.draft, gamma=2)
    for memory in (None, budget):
        with foretell.load(head.target, draft=draft, backend="native", cache_memory=memory) as llm:
            results = llm.generate_many(prompts, **options)
        assert [each.logprobs for each in results] == [each.logprobs for each in plain]
        assert memory or all(each.stats.drafted for each in results)


@pytest.mark.parametrize("kind", [name for name in KINDS if "speculators" in name])
def test_the_eagle_reference_is_that_of_speculators(kind, tmp_path):
    package = pytest.importorskip("speculators.models.eagle3")
    head, tokens, path = KINDS[kind](tmp_path), tiny.random_tokens(12), [4, 5]
    config = package.Eagle3SpeculatorConfig.from_pretrained(head.draft)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs, outputs = package.Eagle3DraftModel.from_pretrained(head.draft, config=config), []
    theirs.lm_head.register_forward_hook(lambda *call: outputs.append(call[2][0, len(tokens) - 2]))
    ids = torch.tensor([[*tokens[1:], *path]])
    with torch.no_grad():
        tapped = torch.cat(head.tapped([*tokens, *path][:-1]), -1)
        theirs.float()(tapped, ids, torch.zeros_like(ids), ttt_steps=3)
        for depth, logits in enumerate(outputs):
            ours = head.logits(tokens, path[:depth])[head.tokens]
            np.testing.assert_allclose(ours, logits, atol=2e-5)
    assert len(outputs) == 3


def test_a_head_trained_on_a_toy_language_gives_several_tokens_a_pass(tmp_path):
    """In this language, each token follows from the two before it."""
    torch.manual_seed(0)
    table = torch.stack([torch.randperm(8) for _ in range(8)])

    def sentences(count=16):
        text = list(torch.randint(8, (2, count)))
        while len(text) < 24:
            text.append(table[text[-1], text[-2]])
        return torch.stack(text, 1)

    built = tiny.model(num_hidden_layers=2, intermediate_size=96, initializer_range=0.04)
    tiny.train(built, lambda ids: built(ids, labels=ids).loss, sentences, 240)
    head = heads.Eagle(tmp_path, original=True, taps=[1, 1], outputs=tiny.VOCAB, built=built)

    def head_loss(ids):
        with torch.no_grad():
            tapped = [built(ids, output_hidden_states=True).hidden_states[1]] * 2
        states, total = head.head.fuse(tapped), 0
        for depth in (1, 2):  # the second goes on from its own states
            logits, states = head.head(
                head.embeddings[ids[:, depth:-1]], states[:, : -1 - (depth == 1)]
            )
            total += torch.nn.functional.cross_entropy(logits.mT, ids[:, depth + 1 :])
        return total

    tiny.train(head.head, head_loss, sentences, 240)
    head.save()
    with foretell.load(head.target, draft=head.draft, backend="native") as llm:
        for prompt in sentences(3)[:, :3].tolist():
            result = llm.generate(prompt, max_tokens=20)
            assert result.tokens == llm.generate(prompt, max_tokens=20, draft=None).tokens
            assert result.stats.tokens_per_pass > 2.5


def test_auto_takes_the_models_own_head_if_its_weights_are_there(tmp_path):
    assert foretell.load(heads.Mtp(tmp_path).target, device="cpu").draft == "self:mtp+lookup"
    assert foretell.load(tmp_path, backend="torch").draft == "lookup"
    tiny.edit_json(tmp_path / "donor/config.json", mtp_num_hidden_layers=1)
    with foretell.load(tmp_path / "donor", device="cpu") as llm:
        assert llm.draft == "lookup"
        with pytest.raises(ForetellError, match="holds no head"):
            llm.generate([1], draft="self:mtp")


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("google/gemma-4-E2B-it", "google/gemma-4-E2B-it-assistant"),
        ("someone/gemma-4-31B-it-GGUF:UD-Q4_K_XL", "google/gemma-4-31B-it-assistant"),
        ("models/Qwen_Qwen3-8B-Q4_K_M.gguf", "RedHatAI/Qwen3-8B-speculator.eagle3"),
        ("Qwen/Qwen3-8B-Base", None),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
    ],
)
def test_a_published_head_is_known_by_its_targets_name(name, head):
    assert published_head(name) == [head] * bool(head)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("speculators", {"hidden_size": 48, "num_hidden_layers": 7}, "72 values, not 48"),
        ("eagle", {"vocab_size": 300}, "272 tokens, not 300"),
        ("eagle with taps", {}, "there are 3"),
        ("assistant", {}, "of a Gemma 4"),
        (
            "assistant",
            {"family": "gemma4_text", **families.GEMMA4, "sliding_window": 9},
            "does not fit",
        ),
    ],
)
def test_a_head_for_another_target_is_refused_by_name(tmp_path, kind, settings, reason):
    head, other = KINDS[kind](tmp_path), tiny.save(tiny.model(**settings), tmp_path / "other")
    with pytest.raises(ForetellError, match=f"head is a head for .*, not for .*other: .*{reason}"):
        foretell.load(other, draft=head.draft, backend="native")


def test_a_head_that_cannot_run_says_why(tmp_path):
    head = KINDS["speculators"](tmp_path)
    with pytest.raises(ForetellError, match="is a draft head: give it as `draft`"):
        foretell.load(head.draft)
    with pytest.raises(ForetellError, match="needs the native back end"):
        foretell.load(head.target, draft=head.draft, backend="torch")
    head.save(without=["d2t"])
    with pytest.raises(ForetellError, match="lacks the tensor d2t"):
        foretell.load(head.target, draft=head.draft, backend="native")
    tiny.edit_json(Path(head.draft, "config.json"), speculators_model_type="peagle")
    with pytest.raises(ForetellError, match="peagle head, which is not implemented"):
        foretell.load(head.target, draft=head.draft, backend="native")
