"""The draft models that `draft="auto"` tries for a target, best first."""

import re
from pathlib import PurePath
from typing import Any, NamedTuple

from foretell.text.tokenizer import Tokenizer


class Candidate(NamedTuple):
    name: str
    parameters: float


class _Sibling(NamedTuple):
    """A family is known by its architecture and tokenizer, which fine-tunes and copies keep."""

    model_types: tuple[str, ...]
    vocabulary: int  # tokens, without the added ones
    parameters: float
    base: str
    instruct: str
    marker: str | None = None  # an added token that tells this generation from the one before


_SIBLINGS = (
    _Sibling(("llama",), 49_152, 135e6, "HuggingFaceTB/SmolLM2-135M", "{}-Instruct"),
    _Sibling(("llama",), 128_000, 1.24e9, "meta-llama/Llama-3.2-1B", "{}-Instruct"),
    _Sibling(("qwen2",), 151_643, 494e6, "Qwen/Qwen2.5-0.5B", "{}-Instruct", "<tool_call>"),
    _Sibling(("qwen2",), 151_643, 494e6, "Qwen/Qwen2-0.5B", "{}-Instruct"),
    _Sibling(("qwen3", "qwen3_moe"), 151_643, 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    _Sibling(
        ("qwen3_5_text", "qwen3_5_moe_text"),
        248_044,
        752e6,
        "Qwen/Qwen3.5-0.8B-Base",
        "Qwen/Qwen3.5-0.8B",
    ),
    _Sibling(("gemma3_text",), 262_144, 268e6, "google/gemma-3-270m", "{}-it"),
    _Sibling(("gpt2",), 50_257, 82e6, "distilbert/distilgpt2", "{}"),
)
_MOST_ADDED = 256
GENERAL = Candidate("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6)  # for any tokenizer

# The largest share of the target's parameters at which a draft in int8 can still pay. The general
# one is right less often.
_LARGEST_SIBLING, _LARGEST_GENERAL = 0.42, 0.14


# A head reads one model's hidden states, so it is known by that model's name, not by its family.
_ASSISTED = {
    "gemma-4-E2B-it": 80e6,
    "gemma-4-E4B-it": 80e6,
    "gemma-4-26B-A4B-it": 420e6,
    "gemma-4-31B-it": 470e6,
}
_WITH_EAGLE = {"Llama-3.1-8B-Instruct": 950e6, "Qwen3-8B": 1e9, "Qwen3-30B-A3B": 520e6}
_HEADS = {
    **{name: Candidate(f"google/{name}-assistant", size) for name, size in _ASSISTED.items()},
    **{
        name: Candidate(f"RedHatAI/{name}-speculator.eagle3", size)
        for name, size in _WITH_EAGLE.items()
    },
}
_PACKAGING = r"(-GGUF)?([-.:](UD-)?(I?Q\d\w*|B?F16|F32))?(-\d+-of-\d+)?(\.gguf)?"


def published_head(name: str) -> list[Candidate]:
    """For the model itself or a GGUF file of it, but not for a fine-tune."""
    last = PurePath(name).name
    patterns = {rf"(\w+[-_])?{re.escape(own)}{_PACKAGING}": head for own, head in _HEADS.items()}
    return [head for each, head in patterns.items() if re.fullmatch(each, last, re.IGNORECASE)]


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
        # Qwen's base models have a chat template too, but end their text with another token.
        chats = tokenizer.has_chat_template and inner.eos_token != "<|endoftext|>"
        chosen = each.instruct.format(each.base) if chats else each.base
        if "coder" in name.lower():  # nothing but the name tells these from the others
            chosen = chosen.replace("Qwen2.5-", "Qwen2.5-Coder-")
        return Candidate(chosen, each.parameters)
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
