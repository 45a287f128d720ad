import copy

import pytest
import torch

import foretell
from foretell import DraftModel, ForetellError, Lookup
from foretell.backends.layers import LayerChoice
from foretell.backends.torch.model import TorchModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import families
import heads
import tiny

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")

MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
LOCAL = {"attention_types": [[["global", "local", "local"], 1]], "window_size": 8, "num_layers": 3}
MODELS = {  # the settings, and whether it takes trees
    "gpt2": ({}, True),
    "gemma4_text": (families.FAMILIES["gemma4_text"], True),
    "gpt_neox": ({}, True),
    "phi3": ({"sliding_window": 8}, True),
    "gemma3_text": ({"sliding_window": 8, "layer_types": MIXED, "head_dim": 16}, True),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, True),
    "bloom": ({}, False),
    "gpt_neo": (LOCAL, False),
    "lfm2": (families.CONV, False),
    "mamba": ({}, False),
    "qwen3_5_text": (families.DELTA, False),
    "rwkv": ({}, False),
}
PROMPT = tiny.tokenizer().encode(tiny.TEXT)


def held(built, **options):
    return foretell.load(built, tokenizer=tiny.tokenizer(), draft=None, **options)


@pytest.fixture(scope="module", params=MODELS)
def built(request):
    built = tiny.model(request.param, tie_word_embeddings=False, **MODELS[request.param][0])
    return heads.randomized(built) if request.param == "rwkv" else built  # it starts with zeros


def test_speculation_gives_the_tokens_of_transformers(built):
    expected = tiny.reference_tokens(built, PROMPT, 40, eos_token_id=None)
    small = DraftModel(tiny.blurred(built, 0.15), tokenizer=tiny.tokenizer(), gamma=12)
    exit_layer = None if getattr(built.config, "num_kv_shared_layers", 0) else 2
    with held(built) as llm:
        assert llm.backend == "torch"
        for draft in (
            None,
            small,
            [small, Lookup(1, 4), DraftModel("self", exit_layer=exit_layer, gamma=3)],
        ):
            result = llm.generate(PROMPT, max_tokens=40, ignore_eos=True, draft=draft)
            assert result.tokens == expected
            if draft:
                tiny.assert_speculated(result)


def test_trees_are_used_where_the_model_takes_a_mask(built):
    model = TorchModel(built, "tiny")
    assert model.takes_trees == MODELS[built.config.model_type][1]
    if model.takes_trees:
        cache, trunk = model.new_cache(), len(PROMPT)
        tree = Tree((*PROMPT, 1, 2, 3, 4), (*range(-1, trunk), trunk - 1, trunk, trunk + 1))
        logits = model.forward([Step(cache, tree, 1)])[0].values
        assert logits[0] == pytest.approx(
            tiny.reference_logits(built, [*PROMPT, 2, 4])[-1], abs=1e-4
        )
        cache.keep([*range(trunk), trunk + 1, trunk + 3])
        logits = model.forward([Step(cache.fork(trunk + 2), Tree.chain([5]), 1)])[0].values
        assert logits[0] == pytest.approx(
            tiny.reference_logits(built, [*PROMPT, 2, 4, 5])[-1], abs=1e-4
        )


def test_a_recurrent_model_resumes_from_a_saved_state():
    built, options = tiny.model("lfm2", **families.CONV), {"max_tokens": 9, "ignore_eos": True}
    first, second = ([*PROMPT, tiny.END, *tiny.random_tokens(9, seed)] for seed in (1, 2))
    with held(built) as llm:
        llm.generate(first, **options | {"ignore_eos": False})
        result = llm.generate(second, **options)
    assert result.stats.cached_tokens == len(PROMPT) + 1
    assert result.tokens == tiny.reference_tokens(built, second, 9, eos_token_id=None)


def test_state_outside_the_cache_is_refused():
    built = tiny.model()
    passes = []
    built.model.norm.register_forward_hook(
        lambda *call: call[2].roll(passes.append(0) or len(passes), -1)
    )
    with pytest.raises(ForetellError, match="cannot be rolled back"):
        held(built)


def test_a_users_model_is_left_as_it_was_and_its_weights_are_shared():
    built = tiny.model("gpt2").train()
    config, modules = copy.deepcopy(built.config), list(built.modules())
    with held(built) as llm:
        draft = DraftModel("self", skip_layers=[0], gamma=3)
        first, second = (llm.generate(PROMPT, max_tokens=9, draft=d).tokens for d in (None, draft))
    assert first == second  # so dropout was off
    assert (built.training, built.config, list(built.modules())) == (True, config, modules)
    shared = TorchModel(built, "tiny").sharing_weights(LayerChoice(exit_layer=1), None)
    assert {*map(id, shared.module.parameters())} < {*map(id, built.parameters())}


def test_a_model_spread_by_a_device_map(target, reference, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    spread = type(reference).from_pretrained(target, device_map=places, offload_folder=tmp_path)
    with held(spread) as llm:
        tokens = llm.generate(PROMPT, max_tokens=12, draft=Lookup(1, 3)).tokens
    assert tokens == tiny.reference_tokens(reference, PROMPT, 12)


@pytest.mark.parametrize(("backend", "other"), [("torch", "native"), ("native", "torch")])
def test_the_back_ends_mix_and_give_one_seeded_text(llm, target, draft, backend, other):
    settings = {"max_tokens": 40, "temperature": 0.8, "top_k": 50, "seed": 3}
    small = DraftModel(draft, backend=other, gamma=3)
    with foretell.load(target, backend=backend, device="cpu", draft=small) as mixed:
        result = mixed.generate(PROMPT, **settings)
    assert result.tokens == llm.generate(PROMPT, **settings).tokens
    tiny.assert_speculated(result)


def test_layer_skipping_agrees_with_the_native_back_end(target):
    def guesses(backend):
        with foretell.load(target, backend=backend, device="cpu", draft=None) as llm:
            draft = DraftModel("self", skip_layers=[1], gamma=2)
            trace = llm.generate(PROMPT, max_tokens=10, draft=draft, trace=True).trace
        return [guess.draft_probability for traced in trace for guess in traced.guesses]

    assert guesses("torch") == pytest.approx(guesses("native"), abs=1e-4)


def test_settings_that_a_loaded_model_cannot_take(reference):
    with pytest.raises(ForetellError, match="tokenizer="):
        foretell.load(reference)
    with pytest.raises(ForetellError, match="already loaded as"):
        held(reference, weights="bf16")
    with pytest.raises(ForetellError, match="hub id or a folder"):
        held(reference, backend="native")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.cuda
def test_a_cuda_target_with_a_draft_on_the_processor(llm, target, draft):
    with foretell.load(target, draft=DraftModel(draft, device="cpu", gamma=3)) as mixed:
        assert mixed.backend == "torch"
        result = mixed.generate(PROMPT, max_tokens=30)
    assert result.tokens == llm.generate(PROMPT, max_tokens=30).tokens
    tiny.assert_speculated(result)
