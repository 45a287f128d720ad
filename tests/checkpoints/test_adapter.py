import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import foretell
from foretell import DraftModel, ForetellError
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny
from tiny import adapted

TOKENS = tiny.random_tokens(40)
LORAS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rslora": {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
    "head": {"target_modules": ["lm_head", "up_proj"]},
    "some layers": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "exclusions": {"target_modules": r".*\.[qk]_proj", "exclude_modules": r".*\.0\..*"},
    "patterns": {
        "target_modules": ["k_proj", "o_proj", "down_proj"],
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {r"^model\.layers\.1\.mlp\.down_proj": 20, "o_proj": 2},
    },
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", LORAS)
def test_logits_are_those_of_peft(target, reference, tmp_path, kind, backend):
    expected = tiny.reference_logits(adapted(tmp_path, **LORAS[kind]), TOKENS)
    assert np.abs(expected - tiny.reference_logits(reference, TOKENS)).max() > 0.05
    model = Target.load(ModelSpec(target, adapter=tmp_path, backend=backend, device="cpu")).model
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


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_adapter_on_gpt2s_transposed_layers(tmp_path, backend):
    folder = tiny.save(tiny.model("gpt2"), tmp_path / "base")
    settings = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    expected = tiny.reference_logits(adapted(tmp_path, tiny.model("gpt2"), **settings), TOKENS)
    model = Target.load(ModelSpec(folder, adapter=tmp_path, backend=backend, device="cpu")).model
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


def edit_tensors(folder, edit):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(edit(tensors), folder / "adapter_model.safetensors")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("tied", [True, False])
def test_an_adapters_own_output_layer_replaces_the_models(tmp_path, backend, tied):
    folder = tiny.save(tiny.model(tie_word_embeddings=tied), tmp_path / "base")
    adapted(tmp_path, tiny.model(tie_word_embeddings=tied), **LORAS["head"])
    edit_tensors(
        tmp_path, lambda old: {n: t * 2 if "base_" in n[5:] else t for n, t in old.items()}
    )
    tuned = peft.PeftModel.from_pretrained(tiny.model(tie_word_embeddings=tied), tmp_path)
    built = Target.load(ModelSpec(folder, adapter=tmp_path, backend=backend, device="cpu"))
    logits = tiny.chain_logits(built.model, TOKENS)
    assert np.abs(logits - tiny.reference_logits(tuned, TOKENS)).max() < 2e-4


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda old: {}, "holds no LoRA weights"),
        (lambda old: {n: t for n, t in old.items() if ".1.self_attn.v" not in n}, "incomplete.*1"),
        (lambda old: {n: t for n, t in old.items() if "lora_B" not in n}, "lora_A alone"),
        (lambda old: {n: t * np.float32(np.inf) for n, t in old.items()}, "not finite"),
    ],
)
def test_a_damaged_adapter(target, tmp_path, backend, edit, named):
    adapted(tmp_path, **LORAS["plain"])
    edit_tensors(tmp_path, edit)
    with pytest.raises(ForetellError, match=named):
        foretell.load(target, adapter=tmp_path, backend=backend)


@pytest.mark.parametrize("whole_tokenizer", [True, False])
def test_an_adapters_chat_template_and_end_tokens_are_used(target, tmp_path, whole_tokenizer):
    adapted(tmp_path, **LORAS["plain"])
    template = "Ticket: {{ messages[0].content }}"
    if whole_tokenizer:
        tiny.tokenizer(template=template).save_pretrained(tmp_path)
    else:
        (tmp_path / "chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "Help"}]
    with foretell.load(target, adapter=tmp_path) as llm:
        result = llm.generate(chat, max_tokens=4)
    assert result.stats.prompt_tokens == len("Ticket: Help")
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {result.tokens[0]}}}')
    with foretell.load(target, adapter=tmp_path) as llm:
        assert llm.generate(chat, max_tokens=4).tokens == result.tokens[:1]
