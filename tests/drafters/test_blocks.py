"""A block drafter that is wired wrongly still gives the right text, so its logits are compared.

With the `dflash` package installed, and DEEPSPEC set to the folder of DeepSpec's source, the
references are held to their authors' code too.
"""

import dataclasses
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import foretell
from foretell import DraftModel, ForetellError
from foretell.backends.native.block_head import NativeBlockHead, NativeSlots
from foretell.backends.native.model import NativeModel
from foretell.core import disk_prefixes
from foretell.drafters.block import BlockDrafter
from foretell.engine.records import BlockRecord

import blocks
import fakes
import families
import tiny

SLIDING = {"use_sliding_window": True, "sliding_window": 20}
SLIDING["layer_types"] = [families.SLIDING, families.FULL]
HYBRID = families.FAMILIES["qwen3_5_moe_text"]
KINDS = {
    "pard": blocks.Pard,
    "dflash": blocks.DFlash,
    "dflash with a window": partial(blocks.DFlash, **SLIDING),
    "dflash on a hybrid with experts": lambda folder: blocks.DFlash(
        folder, tiny.model("qwen3_5_moe_text", **HYBRID), taps=(0, 2)
    ),
    "dflash2": partial(blocks.DFlash2, **SLIDING),
    "dspark": blocks.DSpark,
    "dspark with interleaved rope": partial(blocks.DSpark, rope_is_neox_style=False),
    "dspark from speculators": blocks.Speculators,
}
OPTIONS = {"max_tokens": 14, "ignore_eos": True, "logprobs": True}
PROMPT = [*tiny.random_tokens(230), tiny.END, 7, 8]  # it is read in chunks


@pytest.fixture(scope="module", params=KINDS)
def drafter(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("blocks"))


@pytest.fixture(autouse=True)
def guesses(monkeypatch):
    """The tokens, path, slots and logits of each node that is expanded. Passes take set times."""
    seen, vote = [], BlockDrafter._vote

    def spy(drafter, proposal, forecast):
        tokens, slots = list(proposal.sequence.tokens), drafter._blocks[proposal.sequence].slots
        for path, row in zip(forecast.paths, forecast.rows, strict=True):
            seen.append((tokens, path, slots, forecast.logits.values[row]))
        vote(drafter, proposal, forecast)

    def timed(forward):
        def run(model, *arguments):
            is_target = isinstance(model, NativeModel) and "head" not in model.weights.name[-4:]
            fakes.CLOCK.now += 0.3 if is_target else 1e-4
            return forward(model, *arguments)

        return run

    monkeypatch.setattr(BlockDrafter, "_vote", spy)
    monkeypatch.setattr(NativeModel, "forward", timed(NativeModel.forward))
    monkeypatch.setattr(NativeBlockHead, "forward", timed(NativeBlockHead.forward))
    return seen


@pytest.fixture
def trusting(monkeypatch):
    """A random drafter would soon be idle."""
    monkeypatch.setattr(BlockRecord, "learn", lambda *_: None)


def check(drafter, guesses, count=7):
    """Of the deepest, and of some from every stage."""
    chosen = [*guesses[:: -(-len(guesses) // count)], max(guesses, key=lambda each: len(each[1]))]
    for tokens, path, slots, logits in chosen:
        with torch.no_grad():
            np.testing.assert_allclose(logits, drafter.logits(tokens, path, slots), 0, 1e-4)
    assert chosen[-1][1]
    guesses.clear()


def load(drafter, gamma=4, **settings):
    draft = DraftModel(drafter.draft, weights="f32", gamma=gamma)
    llm = foretell.load(drafter.target, draft=[draft, "lookup"], backend="native", **settings)
    llm._model.registry.loaded(draft).size = 1e-3  # as its passes will turn out to cost
    return llm


@pytest.mark.parametrize("gamma", [4, None], ids=["chain", "tree"])
def test_logits_are_the_references_after_every_kind_of_round(drafter, guesses, gamma, trusting):
    """A prediction that is wrong now and then wins rounds, so blocks are rejected too."""
    prompt = PROMPT
    with load(drafter, gamma) as llm:
        for turn in range(2):
            with foretell.load(drafter.target, draft=None, backend="native") as other:
                plain = other.generate(prompt, **OPTIONS)
            wrong = tuple(token + (at % 5 == 4) for at, token in enumerate(plain.tokens))
            request = dataclasses.replace(llm._model.request(prompt, OPTIONS), prediction=wrong)
            result = llm._model.submit([request])[0].result()
            assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)
            assert result.stats.cached_tokens >= 231 * turn
            tiny.assert_speculated(result)
            check(drafter, guesses)
            prompt = [*prompt, *plain.tokens[:6], 9, 9]


def test_logits_are_the_references_after_a_restart(drafter, guesses, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "LEAST_SECONDS", 0)
    prompt = PROMPT
    for turn in range(2):
        with load(drafter, disk_cache="all") as llm:
            result = llm.generate(prompt, **OPTIONS)
        assert result.stats.cached_tokens >= 231 * turn
        check(drafter, guesses)
        prompt = [*prompt, *result.tokens, 9, 9]


@pytest.mark.parametrize(
    ("kind", "slip"),
    [
        ("dflash", {"sample_from_anchor": True}),
        ("dspark", {"sample_from_anchor": False}),
        ("dflash2", {"aux_hidden_state_layer_ids": [0, 2]}),
        ("dspark", {"target_layer_ids": [1, 3]}),
        ("dflash", {"rope_is_neox_style": False}),
        ("dspark with interleaved rope", {"rope_is_neox_style": True}),
        ("dflash2", {"is_causal": False}),
        ("pard", {"pard_token": 269}),
    ],
    ids=str,
)
def test_a_planted_slip_is_caught(kind, slip, guesses, tmp_path):
    drafter = KINDS[kind](tmp_path)
    tiny.edit_json(Path(drafter.draft, "config.json"), **slip)
    with load(drafter) as llm:
        llm.generate(PROMPT[:30], **OPTIONS)
    with pytest.raises(AssertionError, match="Not equal"):
        check(drafter, guesses)


def test_dsparks_confidence_is_a_second_vote_for_the_best_guess(tmp_path, guesses, monkeypatch):
    drafter, said, confidences = blocks.DSpark(tmp_path), [], NativeSlots.confidences
    monkeypatch.setattr(
        NativeSlots, "confidences", lambda *a: said.extend(confidences(*a)) or said[-1:]
    )
    with load(drafter) as llm:
        llm.generate(PROMPT[:30], **OPTIONS)
        first, second = llm._model._drafters[2].sources
    assert first._offsets
    assert second._offsets
    for (tokens, path, slots, _), confidence in zip(guesses, said, strict=True):
        states = drafter.head(*drafter.inputs(torch.tensor([tokens]), slots))[0, len(path)]
        expected = drafter.confidence(states, torch.tensor([*tokens, *path][-1]))
        assert confidence == pytest.approx(expected.item(), abs=1e-4)


def test_batches_and_pauses_for_memory_change_no_text(drafter, guesses):
    prompts = [tiny.random_tokens(count, count) for count in (1, 2, 60, 61)]
    options = OPTIONS | {"temperature": 1, "seed": 1}
    with foretell.load(drafter.target, draft=None, backend="native") as llm:
        plain = llm.generate_many(prompts, **options)
        budget = 2 * llm._model.target.model.new_cache().growth(80)
    for memory in (None, budget):
        with load(drafter, cache_memory=memory) as llm:
            results = llm.generate_many(prompts, **options)
        assert [each.logprobs for each in results] == [each.logprobs for each in plain]
        if not memory:
            check(drafter, guesses)


@pytest.mark.parametrize("kind", ["dflash", "dflash with a window", "dflash2"])
def test_the_reference_is_that_of_the_dflash_package(kind, tmp_path):
    package, drafter = pytest.importorskip("dflash.model"), KINDS[kind](tmp_path)
    theirs = getattr(package, drafter.stored["architectures"][0]).from_pretrained(drafter.draft)
    tokens, rows = PROMPT[:40], drafter.inputs(torch.tensor([PROMPT[:40]]), 7)[1]
    with torch.no_grad():
        states = drafter.built(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        tapped = package.extract_context_feature(states, theirs.target_layer_ids)
        states = theirs(torch.arange(47)[None], None, rows, tapped)[:, 1 - theirs.block_size :]
        logits, path = theirs.compute_logits(states, drafter.built.lm_head)[0], [0] * 7
        if kind == "dflash2":
            chosen = theirs.propose(states, torch.tensor(tokens[-1:]), drafter.built.lm_head, 1.0)
            path, candidates, chances = (each[0] for each in chosen)
            logits = torch.full_like(logits, -torch.inf).scatter(1, candidates, chances.log())
        for slot, expected in enumerate(logits):
            ours = drafter.logits(tokens, [*map(int, path[:slot])], 7)
            np.testing.assert_allclose(ours.log_softmax(-1), expected.log_softmax(-1), atol=2e-5)


def test_the_dspark_reference_is_that_of_deepspec(tmp_path, monkeypatch):
    if not os.environ.get("DEEPSPEC"):
        pytest.skip("DEEPSPEC is not set")
    monkeypatch.syspath_prepend(os.environ["DEEPSPEC"])
    from deepspec.modeling.dspark.common import extract_context_feature
    from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel

    drafter, tokens = blocks.DSpark(tmp_path), PROMPT[:40]
    config = transformers.AutoConfig.from_pretrained(drafter.draft)
    theirs = Qwen3DSparkModel.from_pretrained(drafter.draft, config=config)
    with torch.no_grad():
        states = drafter.built(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = theirs._forward_backbone(
            position_ids=torch.arange(47)[None],
            noise_embedding=theirs.embed_tokens(torch.tensor([[tokens[-1], *[blocks.MASK] * 7]])),
            target_hidden_states=extract_context_feature(states, theirs.target_layer_ids),
            is_causal=False,
        )
        last = torch.tensor(tokens[-1:])
        path, logits = theirs.sample_draft_tokens(theirs.lm_head(states), first_prev_token_ids=last)
        for slot, expected in enumerate(logits[0]):
            ours = drafter.logits(tokens, path[0, :slot].tolist(), 8)
            np.testing.assert_allclose(ours[ours.isfinite()], expected[ours.isfinite()], atol=2e-5)
        expected = theirs.predict_confidence_step(states, path)
        np.testing.assert_allclose(drafter.confidence(states, path), expected, atol=2e-5)


@pytest.fixture(scope="module")
def toy():
    """A language in which a token nearly always follows from the two before it, and its model."""
    torch.manual_seed(0)
    table = torch.stack([torch.randperm(6) for _ in range(6)])

    def sentences(count, length):
        text = list(torch.randint(6, (2, count)))
        while len(text) < length:
            text.append((table[text[-1], text[-2]] + (torch.rand(count) < 0.05)) % 6)
        return torch.stack(text, 1)

    built = tiny.model(num_hidden_layers=2, intermediate_size=96, initializer_range=0.04)
    tiny.train(built, lambda ids: built(ids, labels=ids).loss, partial(sentences, 16, 30), 400)
    return built.requires_grad_(False), sentences


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pard", "dflash", "dflash2", "dspark"])
def test_a_trained_one_gives_over_three_tokens_a_pass_and_more_as_a_tree(kind, toy, tmp_path):
    built, sentences = toy
    small = {"num_hidden_layers": 2, "intermediate_size": 96, "initializer_range": 0.04}
    taps = {} if kind == "pard" else {"taps": (1, 2)}
    drafter = KINDS[kind](tmp_path, built=built, **small, **taps)

    def loss(ids):
        scores = drafter.scores(ids[:, :-7], ids[:, -8:-1])
        return sum(torch.nn.functional.cross_entropy(each.mT, ids[:, -7:]) for each in scores)

    tiny.train(drafter.head, loss, lambda: sentences(32, int(torch.randint(10, 30, ()))), 1000)
    drafter.save()
    rates, options = [], {"max_tokens": 24, "temperature": 1, "seed": 1}
    prompts = sentences(12, 4).tolist()
    with foretell.load(drafter.target, draft=None, backend="native") as llm:
        plain = [llm.generate(prompt, **options).tokens for prompt in prompts]
        for gamma in (7, None):
            draft = DraftModel(drafter.draft, gamma=gamma)
            llm._model.registry.loaded(draft).size = 1e-3
            results = [llm.generate(prompt, draft=draft, **options) for prompt in prompts]
            assert [each.tokens for each in results] == plain
            rates.append(np.mean([each.stats.tokens_per_pass for each in results]))
    print(f"{kind}: {rates[0]:.2f} tokens a pass as a chain, and {rates[1]:.2f} as a tree")
    assert 3 < rates[0] < rates[1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_hidden_layers": 5}, "follows 4 layers, not 5"),
        ({"num_hidden_layers": 4, "hidden_size": 48}, "72 values, not 48"),
        ({"num_hidden_layers": 4, "vocab_size": 300}, "272 tokens, not 300"),
    ],
)
def test_a_head_for_another_target_is_refused_by_name(tmp_path, settings, reason):
    head, other = blocks.DFlash(tmp_path), tiny.save(tiny.model(**settings), tmp_path / "other")
    with pytest.raises(ForetellError, match=f"head is a head for .*, not for .*other: .*{reason}"):
        foretell.load(other, draft=head.draft, backend="native")


def test_a_variant_that_is_not_implemented_is_refused_by_name(tmp_path):
    head = blocks.DSpark(tmp_path)
    head.head.mask_embedding = torch.nn.Embedding(8, 72)
    head.save()
    with pytest.raises(ForetellError, match="holds the tensor mask_embedding"):
        load(head)
    tiny.edit_json(Path(head.draft, "config.json"), markov_head_type="rnn")
    with pytest.raises(ForetellError, match="markov_head_type=rnn, which is not implemented"):
        load(head)
