import numpy as np
import peft
import pytest
import torch

import foretell
from foretell import DraftModel, ForetellError
from foretell.api.llm import load_models

import tiny

TOKENS = tiny.random_tokens(40)
LORAS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rslora": {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
    "head": {"target_modules": ["lm_head", "up_proj"]},
    "patterns": {
        "target_modules": ["k_proj", "o_proj", "down_proj"],
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {r"^model\.layers\.1\.mlp\.down_proj": 20, "o_proj": 2},
    },
}


def adapted(folder, base=None, **settings):
    base = base or tiny.model()
    base.name_or_path = "someone/base"
    built = peft.get_peft_model(base, peft.LoraConfig(r=5, task_type="CAUSAL_LM", **settings))
    for name, weights in built.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.05)
    built.save_pretrained(folder, save_embedding_layers="lm_head" in settings["target_modules"])
    return built.eval()


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", LORAS)
def test_logits_are_those_of_peft(target, reference, tmp_path, kind, backend):
    expected = tiny.reference_logits(adapted(tmp_path, **LORAS[kind]), TOKENS)
    assert np.abs(expected - tiny.reference_logits(reference, TOKENS)).max() > 0.05
    model = load_models(target, adapter=tmp_path, backend=backend, device="cpu").target
    assert np.abs(tiny.chain_logits(model, TOKENS) - expected).max() < 1e-4


def test_an_adapter_on_the_target_gives_the_merged_models_text(target, tmp_path):
    built = adapted(tmp_path, **LORAS["rslora"])
    with foretell.load(built, tokenizer=tiny.tokenizer()) as wrapped:
        held = wrapped.generate(TOKENS, max_tokens=20).tokens
    with foretell.load(target, adapter=tmp_path) as llm:
        loaded = llm.generate(TOKENS, max_tokens=20).tokens
    assert loaded == held == tiny.reference_tokens(built.merge_and_unload(), TOKENS, 20)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("shared", [True, False])
def test_an_adapter_on_the_draft_changes_the_guesses_and_not_the_text(
    target, reference, tmp_path, backend, shared
):
    built = adapted(tmp_path, **LORAS["rslora"])
    draft = DraftModel("self" if shared else target, adapter=tmp_path, gamma=4)
    with foretell.load(target, backend=backend, device="cpu", draft=draft) as llm:
        result = llm.generate(TOKENS, max_tokens=30, trace=True)
    assert result.tokens == tiny.reference_tokens(reference, TOKENS, 30)
    tiny.assert_speculated(result)
    guess = result.trace[1].guesses[0]
    chances = torch.tensor(tiny.reference_logits(built, TOKENS + result.tokens[:1])[-1]).softmax(0)
    assert guess.draft_probability == pytest.approx(
        float(chances[guess.token]), rel=1e-3 if shared else 0.1
    )


def test_an_adapter_on_gpt2s_transposed_layers(tmp_path):
    folder = tiny.save(tiny.model("gpt2"), tmp_path / "base")
    settings = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    expected = tiny.reference_logits(adapted(tmp_path, tiny.model("gpt2"), **settings), TOKENS)
    model = load_models(folder, adapter=tmp_path, device="cpu").target
    assert np.abs(tiny.chain_logits(model, TOKENS) - expected).max() < 1e-4


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("other", [{"hidden_size": 48}, {"num_hidden_layers": 4}])
def test_an_adapter_for_another_model_is_refused_with_both_names(target, tmp_path, other, backend):
    adapted(tmp_path, tiny.model(**other), **LORAS["plain"])
    with pytest.raises(ForetellError, match=f"someone/base and does not fit {target}"):
        foretell.load(target, adapter=tmp_path, backend=backend)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding"),
    ],
)
def test_variants_are_refused_by_name(target, tmp_path, settings, named):
    adapted(tmp_path, **LORAS["plain"] | settings)
    with pytest.raises(ForetellError, match=named):
        foretell.load(target, adapter=tmp_path)
