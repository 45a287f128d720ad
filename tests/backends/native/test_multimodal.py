"""A multimodal checkpoint runs its text model."""

import json

import numpy as np
import pytest
import transformers

from foretell.checkpoints.names import is_text
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny
from families import FAMILIES

TOKENS = tiny.random_tokens(60)
VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14,
}  # fmt: skip
TEXT = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"}


def multimodal(kind):
    settings = FAMILIES[TEXT[kind]] | {"pad_token_id": 0}
    if kind == "gemma3":  # transformers' multimodal class has no cap, nor has any published model
        settings["final_logit_softcapping"] = None
    text = tiny.config(TEXT[kind], **settings).to_dict()
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(VISION), mm_tokens_per_image=4
    )
    return tiny.built_from(config, loader=transformers.AutoModelForImageTextToText)


def test_experts_that_qwen3_vl_publishes_transposed_are_read(tmp_path):
    built = tiny.model("qwen3_vl_moe_text", **FAMILIES["qwen3_vl_moe_text"])
    tiny.save(built, tmp_path)
    tiny.transpose_experts(built, tmp_path)
    assert distance(tmp_path, built, backend="native") < 1e-4


def test_the_unified_gemma_4_runs_without_its_embedders(tmp_path):
    text = tiny.config("gemma4_unified_text", **FAMILIES["gemma4_unified_text"], pad_token_id=0)
    vision = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}
    config = transformers.AutoConfig.for_model(
        "gemma4_unified", text_config=text.to_dict(), vision_config=vision, audio_config={}
    )
    built = tiny.built_from(config, loader=transformers.AutoModelForImageTextToText)
    assert distance(tiny.save(built, tmp_path), built, backend="native") < 1e-4


def distance(folder, built, **options):
    logits = tiny.chain_logits(
        Target.load(ModelSpec(folder, device="cpu", **options)).model, TOKENS
    )
    return np.abs(logits - tiny.reference_logits(built, TOKENS)).max()


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize("kind", TEXT)
def test_the_shards_of_other_media_are_never_opened(tmp_path, kind, published_names, caplog):
    built = multimodal(kind)
    tiny.save(built, tmp_path, max_shard_size="1KB", save_original_format=published_names)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(places.values()) - {file for name, file in places.items() if is_text(name)}
    assert others
    for file in others:
        (tmp_path / file).unlink()
    assert distance(tmp_path, built, backend="native") < 1e-4
    assert not [record for record in caplog.records if record.name == "foretell"]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", TEXT)
def test_an_adapter_that_covers_the_vision_tower_too(tmp_path, kind, backend):
    built = multimodal(kind)
    folder = tiny.save(built, tmp_path / "base")
    targets = r".*(language_model.*[qv]_proj|vision_tower.*(fc1|up_proj\.linear))"
    tuned = tiny.adapted(tmp_path, built, target_modules=targets)
    assert distance(folder, tuned, adapter=tmp_path, backend=backend) < 1e-4
