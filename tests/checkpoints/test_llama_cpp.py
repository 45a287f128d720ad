"""Against llama.cpp's own converter and vocabularies. Set LLAMA_CPP to the folder of its source."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import foretell
from foretell.architectures.families import GGUF_FAMILIES
from foretell.checkpoints.gguf import file
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec
from foretell.text import gguf

import blocks
import families
import heads
import scaled
import tiny

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif(not SOURCE.name, reason="LLAMA_CPP is not set")

# GGUF has no key for some fields, so those have the values of the published models.
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 6}
CONFIGS = {
    **{name: (name, families.FAMILIES[name]) for name in ("granite", "llama", "olmo3", "qwen3")},
    **{name: families.VARIANTS[name] for name in ("tied", "llama3", "yarn", "phi-4")},
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"rope_parameters": families.FAMILIES["gemma3_text"]["rope_parameters"]},
    ),
    "gemma4": ("gemma4_text", families.FAMILIES["gemma4_text"]),
    "gemma4 with keys as values": families.VARIANTS["keys as values"],
    **{
        name: (name, families.FAMILIES[name])
        for name in ("granitemoe", "olmoe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
    },
    "gemma4 with experts": families.VARIANTS["gemma 4 with experts"],
    "lfm2": ("lfm2", families.CONV),
    "lfm2_moe": ("lfm2_moe", families.CONV | families.EXPERTS | {"num_dense_layers": 1}),
    "mixtral": ("mixtral", families.LOCAL_EXPERTS),
    "qwen3_moe": ("qwen3_moe", families.EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "gpt2": ("gpt2", {"n_ctx": 512}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": families.GROWING
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0},
        },
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", families.FAMILIES["phi3"]),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "gpt_oss": ("gpt_oss", families.FAMILIES["gpt_oss"]),
    **{
        name: (name, families.FAMILIES[name])
        for name in (
            "lfm3",
            "nemotron_h",
            "qwen3_vl_text",
            "qwen3_vl_moe_text",
            "gemma4_unified_text",
        )
    },
    **{name: families.VARIANTS[name] for name in ("dense nemotron", "latent experts")},
    "fused": ("llama", families.FAMILIES["llama"]),
    "experts fused": ("qwen3_next", families.FAMILIES["qwen3_next"]),
    "granite 4": ("granitemoehybrid", families.FAMILIES["granitemoehybrid"]),
    "dense granite 4": (
        "granitemoehybrid",
        families.GRANITE4
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 50},
    ),
}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 8,
    "layer_types": families.WINDOW["layer_types"][:2],
}
BLOCK_HEADS = {
    "dflash": blocks.DFlash,
    "dflash2": partial(blocks.DFlash2, **SLIDING),
    "dspark": partial(blocks.DSpark, rope_is_neox_style=False),
    "speculators": blocks.Speculators,
}
SCALED = ("one scale", "ModelOpt's NVFP4", "compressed NVFP4", "MXFP4")
# It does not know the tiny tokenizer, so each class is told to write it as GPT-2's.
CONVERT = """
import json, sys
sys.path[:0] = [{source!r}, {source!r} + "/gguf-py"]
import conversion, convert_hf_to_gguf
from conversion.base import ModelBase, TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
prepare = TextModel.prepare_metadata
def with_plain_vocabulary(self, *arguments, **options):
    if not self.target_model_dir:  # a head asks its target's class
        self.set_vocab = self._set_vocab_gpt2
    prepare(self, *arguments, **options)
from conversion.llama import LlamaModel
LlamaModel.set_vocab = TextModel._set_vocab_gpt2
TextModel.prepare_metadata = with_plain_vocabulary
usual = ModelBase.load_hparams
def load_hparams(folder, is_mistral_format):  # transformers' defaults would add experts
    stored = json.loads((folder / "config.json").read_text())
    return stored if folder.name == "dense nemotron" else usual(folder, is_mistral_format)
ModelBase.load_hparams = staticmethod(load_hparams)
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outfile", folder + ".gguf"]
    sys.argv += ["--outtype", "f32"] * (not folder.endswith("one scale"))  # it would widen FP8
    sys.argv += ["--no-mtp"] * folder.endswith(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"))
    sys.argv += ["--fuse-qkv", "--fuse-gate-up-exps"] * folder.endswith("fused")
    sys.argv += ["--target-model-dir", folder[:-4] + "target"] * folder.endswith("/head")
    try:
        convert_hf_to_gguf.main()
    except Exception as error:
        print(folder, repr(error))
"""


def as_published(built, folder):
    """The converter knows only the published checkpoints' ways, which transformers has left."""
    config, stored = built.config, json.loads((folder / "config.json").read_text())
    match config.model_type:
        case "granitemoehybrid":
            names = {families.MAMBA: "mamba", families.FULL: "attention"}
            stored["layer_types"] = [names[kind] for kind in config.layer_types]
        case "nemotron_h":
            pattern = config.hybrid_override_pattern
            stored |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
            del stored["layers_block_type"]
            if "E" not in pattern:
                del stored["num_experts_per_tok"]
        case "gemma4_unified_text":
            stored["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        case "qwen3_vl_moe":
            tiny.transpose_experts(built, folder)
    (folder / "config.json").write_text(json.dumps(stored))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    models = {name: tiny.model(family, **settings) for name, (family, settings) in CONFIGS.items()}
    folders = [tiny.save(built, root / name) for name, built in models.items()]
    for name, built in models.items():
        as_published(built, root / name)
    models |= {form: scaled.saved(root / form, *scaled.FORMS[form]) for form in SCALED}
    folders += [root / form for form in SCALED]
    models["mtp"] = heads.Mtp(root / "mtp")
    folders.insert(0, models["mtp"].target)  # first, since the converter remembers --no-mtp
    for name, kind in BLOCK_HEADS.items():
        models[name] = kind(root / name)
        folders.append(models[name].draft)
    subprocess.run(
        [sys.executable, "-c", CONVERT.format(source=str(SOURCE)), *folders],
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return root, models


@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_model_gives_its_checkpoints_logits(converted, name):
    (root, models), tokens = converted, tiny.random_tokens(200)
    logits = tiny.chain_logits(Target.load(ModelSpec(root / f"{name}.gguf")).model, tokens)
    expected = tiny.reference_logits(models[name], tokens)[:, : logits.shape[1]]
    np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize("form", SCALED)
def test_converted_narrow_floats_keep_their_numbers(converted, form):
    (root, models), tokens = converted, tiny.random_tokens(20)
    path, kind = root / f"{form}.gguf", "F8_E4M3" if form == "one scale" else form[-5:]
    assert kind in {tensor.type for tensor in file.read(path)[1].values()}
    logits = tiny.chain_logits(Target.load(ModelSpec(path, weights="f32")).model, tokens)
    expected = tiny.reference_logits(models[form], tokens)
    np.testing.assert_allclose(logits, expected, atol=0.05 if kind == "F8_E4M3" else 1e-3)


def test_every_architecture_is_converted(converted):
    written = {file.read(path)[0]["general.architecture"] for path in converted[0].glob("*.gguf")}
    assert written == GGUF_FAMILIES.keys()


def chances(target, draft):
    draft = foretell.DraftModel(draft, weights="f32", gamma=3)
    with foretell.load(target, draft=draft, backend="native") as llm:
        trace = llm.generate(tiny.random_tokens(30), max_tokens=8, trace=True).trace
    found = [guess.draft_probability for each in trace for guess in each.guesses]
    assert len(found) > 9
    return found


def test_a_converted_head_guesses_as_its_checkpoints_does(converted):
    expected = chances(converted[0] / "mtp", "self:mtp")
    assert chances(converted[0] / "mtp.gguf", "self:mtp") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", BLOCK_HEADS)
def test_a_converted_block_head_guesses_as_its_checkpoint_does(converted, kind):
    head = converted[1][kind]
    expected = chances(head.target, head.draft)
    assert chances(head.target, f"{head.draft}.gguf") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gemma-4",
        "phi-3",
        "gpt-2",
        "starcoder",
        "refact",
        "mpt",
        "command-r",
    ],
)
def test_a_vocabulary_gives_the_expected_ids(name):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = gguf.build(name, file.read(path)[0])
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
