"""Ollama's store and its converter's files, each beside the same model as llama.cpp writes it.

The differences are those of Ollama's `convert/` and `llama/compat/`.
"""

import re

import numpy as np
import pytest

import foretell
from foretell import ForetellError
from foretell.runtime.catalog import cached_models

import handmade
import hubs
import ollamas
import tiny
from handmade import ENDS, LLAMA, QWEN35, QWEN35_SIZES, block, guesses, logprobs, weights, write

MEDIA = weights(**{"v.blk.0.ln1": 8, "mm.input_projection": (8, 8), "a.conv1d.0": 8})
EPSILON = "attention.layer_norm_rms_epsilon"


@pytest.fixture(autouse=True)
def own_stores(tmp_path, monkeypatch):
    hubs.use_own_stores(tmp_path, monkeypatch)


def stack(count, **shapes):
    return ENDS | {n: each for at in range(count) for n, each in block(at, **shapes).items()}


def renamed(tensors, names):
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): each for name, each in tensors.items()}
    return tensors


POST_NORMS = {"post_attention_norm": 64, "post_ffw_norm": 64}
GEMMA = POST_NORMS | {"attn_q_norm": 32, "attn_k_norm": 32}
WINDOW = {"attention.sliding_window": 16}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
YARN |= {"rope.scaling.original_context_length": 32}
EXPERTS = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), (4, 64, 64))
EXPERTS |= {"ffn_gate_inp": (4, 64)}
COUNTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
SHARED = dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"), (64, 64))
SHARED |= {"ffn_gate_inp_shexp": 64, **dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"))}
GEMMA4_NORMS = dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), 64)
GEMMA4 = stack(2, **GEMMA, **EXPERTS, **GEMMA4_NORMS, layer_output_scale=1)
GEMMA4 |= {f"blk.{at}.ffn_gate_inp.scale": handmade.values(64) for at in range(2)}
GEMMA4 |= {f"blk.{at}.ffn_down_exps.scale": handmade.values(4) for at in range(2)}
GEMMA4 |= {"rope_freqs.weight": np.float32([1] * 4 + [1e30] * 12)}
GEMMA4_SIZES = WINDOW | COUNTS | {"block_count": 2, "attention.key_length_swa": 32}
GEMMA4_SIZES |= {"attention.sliding_window_pattern": [True, False]}
SHORT_CONV = {"shortconv.in_proj": (192, 64), "shortconv.out_proj": (64, 64)}
LFM2 = ENDS | block(0, attends=False, **SHORT_CONV, **{"shortconv.conv": (64, 3)})
LFM2 |= block(1, attn_q_norm=32, attn_k_norm=32)

# The architecture, tensors and metadata as llama.cpp has them, and then what differs in Ollama's.
LAYOUTS = {
    "gemma3 4b": (
        "gemma3", stack(6, **GEMMA),
        WINDOW | {"block_count": 6, "context_length": 131_072},
        {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        {"own": {EPSILON: None, "mm.tokens_per_image": 256}},
    ),
    "gemma3 1b": (
        "gemma3", stack(26, **GEMMA), WINDOW | {"block_count": 26},
        {"rope.freq_base": 5e5, "rope.freq_base_swa": 500.0},
        {"own": {
            "rope.global.freq_base": 5e5, "rope.local.freq_base": 500.0,
            "final_logit_softcapping": 30.0,
        }},
    ),
    "gemma4": (
        "gemma4", GEMMA4, GEMMA4_SIZES, {},
        {"names": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}},
    ),
    "qwen3.5": (
        "qwen35", QWEN35, QWEN35_SIZES, {},
        {"names": {r"ssm_dt\.bias": "ssm_dt"}, "own": {"attention.head_count_kv": [0, 1]}},
    ),
    "ministral 3": (
        "mistral3", LLAMA, YARN,
        {
            "rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_beta_slow": 0.5,
            "rope.scaling.yarn_log_multiplier": 0.5, "attention.temperature_scale": 0.3,
        },
        {"own": {
            "rope.scaling.beta_fast": 2.0, "rope.scaling.beta_slow": 0.5,
            "rope.scaling.mscale_all_dim": 0.5, "rope.scaling_beta": 0.3,
        }},
    ),
    "mistral small": (
        "mistral3", LLAMA, {}, {},
        {"own": {"rope.scaling.type": "default", "rope.scaling.factor": 0.0}},
    ),
    "olmo3": (
        "olmo2",
        stack(4, attn_norm=None, ffn_norm=None, attn_q_norm=64, attn_k_norm=32, **POST_NORMS),
        WINDOW | YARN | {"block_count": 4}, {"rope.scaling.yarn_attn_factor": 1.5},
        {"architecture": "olmo3", "own": {"rope.scaling.attn_factor": 1.5}},
    ),
    "lfm2": (
        "lfm2", renamed(LFM2, {"^output_norm": "token_embd_norm"}),
        {"block_count": 2, "shortconv.l_cache": 3}, {},
        {"names": {"token_embd_norm": "output_norm"}, "own": {"feed_forward_length": 96}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_file_gives_the_text_of_llama_cpps(layout, tmp_path):
    architecture, tensors, sizes, usual, differences = LAYOUTS[layout]
    right = write(tmp_path / "a.gguf", tensors, architecture, sizes | usual)
    theirs = write(
        tmp_path / "b.gguf",
        renamed(tensors, differences.get("names", {})) | MEDIA,
        differences.get("architecture", architecture),
        sizes | differences.get("own", {}),
    )
    prompt = tiny.random_tokens(90)
    assert logprobs(ollamas.pull("m", model=theirs), prompt) == logprobs(right, prompt)


def test_a_long_gemma_3_from_llama_cpp_is_not_scaled(tmp_path):
    tensors, sizes = stack(6, **GEMMA), WINDOW | {"block_count": 6}
    long = write(tmp_path / "a.gguf", tensors, "gemma3", sizes | {"context_length": 131_072})
    assert logprobs(long) == logprobs(write(tmp_path / "b.gguf", tensors, "gemma3", sizes))


def pieces(*tokens, **more):
    """A SentencePiece vocabulary that fills the embeddings, and then has `tokens`."""
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts += [*"abc\u2581", "ab", "bc", *(f"<unused{n}>" for n in range(7)), *tokens]
    types = [2, 3, 3, *[6] * 256, *[1] * 13, *[3] * len(tokens)]
    words = {"model": "llama", "tokens": texts, "token_type": types}
    return words | {"scores": [0.0] * len(texts), "bos_token_id": 1, "eos_token_id": 2} | more


def test_its_gemma_3_adds_no_space_and_has_no_token_for_an_image(tmp_path):
    sizes, words = WINDOW | {EPSILON: None}, pieces("<image_soft_token>")
    file = write(tmp_path / "m.gguf", stack(1, **GEMMA), "gemma3", sizes, words)
    with foretell.load(file, draft=None) as llm:
        assert llm.generate("ab", max_tokens=1).stats.prompt_tokens == 2
        assert llm.generate("<image_soft_token>", max_tokens=1).stats.prompt_tokens > 9


def test_its_gemma_4_follows_the_merges_and_ends_at_any_listed_token(tmp_path):
    words = pieces(merges=["b c"], eos_token_ids=[2, 260])
    file = write(tmp_path / "m.gguf", GEMMA4, "gemma4", GEMMA4_SIZES, words)
    with foretell.load(file, draft=None) as llm:
        assert llm._model.tokenizer.encode("abc", special=False) == [259, 264]
        assert llm.generate("a", max_tokens=3, logit_bias={260: 100}).tokens == [260]


@pytest.mark.parametrize(
    ("architecture", "right"), [("mistral3", "tekken"), ("llama", "llama-bpe")]
)
def test_the_pre_tokenizer_that_it_calls_default(tmp_path, architecture, right):
    tokens = [*tiny.tokenizer().convert_ids_to_tokens(range(258)), "<|start_header_id|>", "12"]
    words = {"tokens": tokens, "token_type": [1] * 256 + [3, 3, 3, 1], "merges": ["1 2"]}
    files = [
        write(tmp_path / f"{pre}.gguf", None, architecture, vocabulary=words | {"pre": pre})
        for pre in (right, "default")
    ]
    assert logprobs(files[0], "1112 12") == logprobs(files[1], "1112 12")


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_the_head_in_its_qwen_is_the_draft(tmp_path, architecture):
    (head, sizes), body, counts = handmade.mtp_head(), QWEN35, {}
    if architecture == "qwen35moe":
        counts = COUNTS | {"expert_shared_feed_forward_length": 64}
        mixed = [block(at, attends=False, ffn_norm=None, **EXPERTS, **SHARED) for at in range(3)]
        dense = re.compile(r"ffn_(gate|up|down)\.")
        body, head = (
            {n: t for n, t in part.items() if not dense.search(n)} for part in (body, head)
        )
        body, head = body | mixed[0] | mixed[1], head | mixed[2]
    right = write(tmp_path / "a.gguf", body | head, architecture, sizes | counts)

    own = {name: each - name.endswith("norm.weight") for name, each in head.items()}
    for role in ("gate", "up", "down") * bool(counts):
        for index, each in enumerate(own.pop(f"blk.2.ffn_{role}_exps.weight")):
            own[f"blk.2.mlp.experts.{index}.{role}_proj.weight"] = each
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    own = renamed(own, names | {"shared_head_": "", "blk.2.nextn": "mtp", "blk.2": "mtp.layers.0"})
    counts |= {"feed_forward_length": 0} if counts else {}
    theirs = write(tmp_path / "b.gguf", body | own | MEDIA, architecture, QWEN35_SIZES | counts)
    name = ollamas.pull("m", model=theirs)
    assert foretell.load(name).draft == "self:mtp+lookup"
    assert guesses(name, "self:mtp") == pytest.approx(guesses(right, "self:mtp"), rel=1e-4)


def test_a_draft_that_comes_with_a_model_is_taken(tmp_path):
    tensors, sizes = handmade.mtp_head()
    head = write(tmp_path / "head.gguf", ENDS | tensors, "qwen35", sizes)
    model = write(tmp_path / "m.gguf", QWEN35, "qwen35", QWEN35_SIZES)
    name = ollamas.pull("m", model=model, draft=head)
    expected = ollamas.store() / "blobs" / ollamas.blob(head).replace(":", "-")
    assert foretell.load(name).draft == cached_models()[0].draft == f"{expected}+lookup"


def link(name, manifest):
    """As Ollama does from 0.40 on."""
    (path := ollamas.store() / "manifests-v2" / name).parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("../../../../blobs/" + ollamas.blob(manifest).replace(":", "-"))


def test_newer_manifests_and_lists_of_them(tmp_path, reference):
    model, other = write(tmp_path / "a.gguf"), write(tmp_path / "b.gguf", stack(1))
    parts = handmade.split(reference, tmp_path)
    runners = {
        "mlx": ollamas.blob(ollamas.manifest(tensor=b"")),
        "llamacpp": "sha256:" + "0" * 64,  # which was not pulled
        "ggml": ollamas.blob(ollamas.manifest(model=model)),
    }
    children = [{"runner": runner, "digest": digest} for runner, digest in runners.items()]
    ollamas.pull("plain", model=other)
    link("ollama.com/library/plain/latest", ollamas.manifest(model=model))
    link("ollama.com/library/listed/8B", {"manifests": children})
    link("ollama.com/library/mlx/latest", {"manifests": children[:2]})
    link("ollama.com/me/m/latest", ollamas.manifest(model=model))
    link("hf.co/me/m/latest", ollamas.manifest(model=tuple(parts)))
    for name in ("plain", "Listed:8b", "me/m", "registry.ollama.ai/library/plain:latest"):
        assert logprobs(f"ollama:{name}") == logprobs(model)
    assert logprobs("ollama:hf.co/me/m") == logprobs(parts[0])
    with pytest.raises(ForetellError, match="mlx is not a GGUF model"):
        foretell.load("ollama:mlx")
    listed = ["ollama:listed:8B", "ollama:plain:latest", "ollama:me/m:latest"]
    assert [each.name for each in cached_models()] == listed
