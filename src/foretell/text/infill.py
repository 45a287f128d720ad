"""Prompts that ask a code model for the text between a prefix and a suffix."""

from typing import NamedTuple

from foretell.text.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix and after both: Qwen's and CodeGemma's,
# StarCoder's and Granite's, and DeepSeek's.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


class Infill(NamedTuple):
    prompt: str
    ends: frozenset[int]  # besides the model's own


def infill(tokenizer: Tokenizer, prefix: str, suffix: str) -> Infill | None:
    """None if the model has no tokens for it."""
    added = tokenizer.inner.get_added_vocab()
    for first, second, third in _MARKERS:
        if {first, second, third} <= added.keys():
            ends = frozenset(added[end] for end in (*_ENDS, first, second, third) if end in added)
            return Infill(first + prefix + second + suffix + third, ends)
    return None
