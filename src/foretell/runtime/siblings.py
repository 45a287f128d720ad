"""The draft models that `draft="auto"` tries for a target, best first."""

import re
from pathlib import PurePath
from typing import Any, NamedTuple

from foretell.text.tokenizer import Tokenizer


class Candidate(NamedTuple):
    """Its repositories need no sign-in."""

    name: str
    parameters: float
    gguf: str | None = None  # a repository with its Q4_K_M and its Q8_0
    ollama: str | None = None  # its name there


class _Sibling(NamedTuple):
    """A family is known by its architecture and tokenizer, which fine-tunes and copies keep."""

    model_types: tuple[str, ...]
    vocabulary: int  # tokens, without the added ones
    base: str
    instruct: Candidate
    marker: str | None = None  # an added token that tells this generation from the one before
    word: str = ""  # in the target's name, where nothing else tells it from the others


def _instruct(name: str, parameters: float, ollama: str, gguf_owner: str = "unsloth") -> Candidate:
    return Candidate(name, parameters, f"{gguf_owner}/{PurePath(name).name}-GGUF", ollama)


GENERAL = _instruct("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, "smollm2:135m")  # for any model
# Meta's and Google's own repositories are gated, so those two come from Unsloth's copies.
_SIBLINGS = (
    _Sibling(("llama",), 49_152, "HuggingFaceTB/SmolLM2-135M", GENERAL),
    _Sibling(
        ("llama",), 128_000, "unsloth/Llama-3.2-1B",
        _instruct("unsloth/Llama-3.2-1B-Instruct", 1.24e9, "llama3.2:1b"),
    ),
    _Sibling(
        ("qwen2",), 151_643, "Qwen/Qwen2.5-Coder-0.5B",
        _instruct("Qwen/Qwen2.5-Coder-0.5B-Instruct", 494e6, "qwen2.5-coder:0.5b", "Qwen"),
        marker="<tool_call>", word="coder",
    ),
    _Sibling(
        ("qwen2",), 151_643, "Qwen/Qwen2.5-0.5B",
        _instruct("Qwen/Qwen2.5-0.5B-Instruct", 494e6, "qwen2.5:0.5b", "Qwen"),
        marker="<tool_call>",
    ),
    _Sibling(
        ("qwen2",), 151_643, "Qwen/Qwen2-0.5B",
        _instruct("Qwen/Qwen2-0.5B-Instruct", 494e6, "qwen2:0.5b", "Qwen"),
    ),
    _Sibling(
        ("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), 151_643,
        "Qwen/Qwen3-0.6B-Base", _instruct("Qwen/Qwen3-0.6B", 596e6, "qwen3:0.6b"),
    ),
    _Sibling(
        ("qwen3_5_text", "qwen3_5_moe_text"), 248_044, "Qwen/Qwen3.5-0.8B-Base",
        _instruct("Qwen/Qwen3.5-0.8B", 752e6, "qwen3.5:0.8b"),
    ),
    _Sibling(
        ("gemma3_text",), 262_144, "unsloth/gemma-3-270m",
        _instruct("unsloth/gemma-3-270m-it", 268e6, "gemma3:270m"),
    ),
    _Sibling(("gpt2",), 50_257, "distilbert/distilgpt2", Candidate("distilbert/distilgpt2", 82e6)),
)  # fmt: skip
_MOST_ADDED = 256

# The largest share of the target's parameters at which a draft in int8 can still pay. The general
# one is right less often.
_LARGEST_SIBLING, _LARGEST_GENERAL = 0.42, 0.14


# A head reads one model's hidden states, so it is known by that model's name, not by its family.
_ASSISTED = [f"gemma-4-{size}-it" for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")]
_WITH_EAGLE = ("Llama-3.1-8B-Instruct", "Qwen3-8B", "Qwen3-30B-A3B")
_HEADS = {
    **{name: f"google/{name}-assistant" for name in _ASSISTED},
    **{name: f"RedHatAI/{name}-speculator.eagle3" for name in _WITH_EAGLE},
}
_WITH_DFLASH = (
    "Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B",
    "Qwen3.6-27B", "Qwen3.6-35B-A3B", "Qwen3-Coder-Next", "gpt-oss-20b", "gpt-oss-120b",
)  # fmt: skip
_BLOCK_HEADS = {
    **{name: f"z-lab/{name}-DFlash" for name in _WITH_DFLASH},
    **{f"Qwen3-{size}B": f"deepseek-ai/dspark_qwen3_{size}b_block7" for size in (4, 8, 14)},
    "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "gemma-4-12B-it": "deepseek-ai/dspark_gemma4_12b_block7",
    "LFM2.5-1.2B-Instruct": "LiquidAI/LFM2.5-1.2B-Instruct-DSpark",
}
# A sibling that was tuned to draft in blocks serves the same targets.
PARD = {
    "Qwen/Qwen3-0.6B": "amd/PARD-Qwen3-0.6B",
    "Qwen/Qwen2.5-0.5B-Instruct": "amd/PARD-Qwen2.5-0.5B",
    "unsloth/Llama-3.2-1B-Instruct": "amd/PARD-Llama-3.2-1B",
}
BLOCK_DRAFTERS = {*_BLOCK_HEADS.values(), *PARD.values()}
_OWNER = r"([\w-]+_|Meta-)?"  # which some publishers put before a name
_PACKAGING = r"(-GGUF|[-.:](UD-)?(I?Q\d\w*|B?F16|F32))*(-\d+-of-\d+)?(\.gguf)?"


def is_copy(name: str, model: str) -> bool:
    """Whether a repository or file is that model or a GGUF file of it, and not a fine-tune."""
    pattern = rf"{_OWNER}{re.escape(model)}{_PACKAGING}"
    return bool(re.fullmatch(pattern, PurePath(name).name, re.IGNORECASE))


def published_head(name: str) -> list[str]:
    return [head for model, head in _HEADS.items() if is_copy(name, model)]


def published_block_head(name: str) -> list[str]:
    return [head for model, head in _BLOCK_HEADS.items() if is_copy(name, model)]


def candidates(name: str, config: Any, tokenizer: Tokenizer) -> list[Candidate]:
    config = config.get_text_config()
    size, found = _parameters(config), []
    sibling = _sibling(name, config, tokenizer)
    if sibling and sibling.parameters <= _LARGEST_SIBLING * size:
        found.append(sibling)
    if GENERAL not in found and GENERAL.parameters <= _LARGEST_GENERAL * size:
        found.append(GENERAL)
    return found


def _sibling(name: str, config: Any, tokenizer: Tokenizer) -> Candidate | None:
    inner = tokenizer.inner
    for each in _SIBLINGS:
        added = inner.vocab_size - each.vocabulary  # a GGUF file counts those among the others
        if config.model_type not in each.model_types or not 0 <= added <= _MOST_ADDED:
            continue
        if each.marker and each.marker not in inner.get_added_vocab():
            continue
        if each.word not in name.lower():
            continue
        # Qwen's base models have a chat template too, but end their text with another token.
        chats = tokenizer.has_chat_template and inner.eos_token != "<|endoftext|>"
        return each.instruct if chats else Candidate(each.base, each.instruct.parameters)
    return None


def _parameters(config: Any) -> float:
    """Roughly, for any architecture. It is 0 if the config does not have the usual fields."""
    fields = config.to_dict()
    hidden, layers, heads = (
        getattr(config, field, None) or 0
        for field in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    )
    inner = fields.get("intermediate_size")
    if active := fields.get("num_experts_per_tok"):  # what one token reads
        inner = active * (fields.get("moe_intermediate_size") or inner or 0)
    feed_forward = 3 * inner if isinstance(inner, int) else 8 * hidden
    shared = (fields.get("num_key_value_heads") or heads) / heads if heads else 1
    attention = 2 * (1 + shared) * (heads * (fields.get("head_dim") or 0) or hidden)
    return float(hidden * (layers * (feed_forward + attention) + (fields.get("vocab_size") or 0)))
