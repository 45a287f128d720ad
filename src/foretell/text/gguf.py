"""The tokenizer that a GGUF file describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from foretell.checkpoints.gguf.tokens import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Tokens,
    stored_templates,
)
from foretell.core.errors import ForetellError
from foretell.text.plain import PlainTokenizer

_SPACE = "\u2581"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|\p{{N}}{digits}|{signs}|{_SPACES}"


def _cased_words(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# How each pre-tokenizer cuts text, under llama.cpp's names. GPT-2's own cut follows the first two.
_GPT2, _DIGITS = "", r"\p{N}"
_CUTS: Mapping[str, str] = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt", "granite-docling"), _GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), _DIGITS),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx", "lfm2"), _words("{1,3}")
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), _words("")),
    "qwen35": _words("", r"\p{L}\p{M}"),
    # Nemotron's files say "pixtral". Its vocabulary is Tekken's, and was trained with this cut.
    **dict.fromkeys(("tekken", "pixtral"), _cased_words("", "")),
    "gpt-4o": _cased_words("{1,3}", _CONTRACTION + "?"),
}
_COMPOSING = ("qwen2", "deepseek-r1-qwen", "olmo", "mpt", "command-r")  # to NFC
# A word that is a token is taken whatever the merges.
_WHOLE_WORDS = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "lfm2",
    "tekken",
    "pixtral",
    "smaug-bpe",
    "gpt-4o",
)
# The comment and its line break, which Jinja drops, leave a template's first line at the margin.
_WRITE_START = "{{ bos_token }}{# #}\n"


def build(name: str, metadata: Mapping[str, Any]) -> PlainTokenizer:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, cut = str(own.get("model")), str(own.get("pre"))
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ForetellError(
            f"{name} has a tokenizer of the kind {kind!r}, which is not implemented"
        )
    if kind == "gpt2" and cut not in _CUTS:
        raise ForetellError(f"{name} has the pre-tokenizer {cut!r}, which is not implemented")
    found = Tokens(metadata)
    tokens, types = [*found.texts], [*found.types]
    while types[-1] == UNUSED:  # they only pad the output layer
        del tokens[-1], types[-1]
    inner = _byte_level(tokens, own, cut) if kind == "gpt2" else _sentencepiece(tokens, types, own)
    strips = kind == "llama" and metadata.get("general.architecture") == "phi3"
    inner.add_tokens(
        [
            AddedToken(
                text,
                special=each != USER_DEFINED,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, each in zip(tokens, types, strict=True)
            if each in (UNKNOWN, CONTROL, USER_DEFINED) and text
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {role: found.id_of(key) for role, key in roles.items()}
    named = {role: tokens[id] for role, id in ids.items() if id is not None and id < len(tokens)}
    adds = {"bos": found.start is not None, "eos": own.get("add_eos_token")}
    around = {role: [role] if adds[role] and role in named else [] for role in adds}
    inner.post_processor = processors.TemplateProcessing(
        single=[*around["bos"], "$A", *around["eos"]],
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [named[role]]}
            for role in adds
            if role in named
        ],
    )
    by_role = {f"{role}_token": text for role, text in named.items()}
    # transformers would do the same, and the text of such a token is then never split.
    added = {each.content for each in inner.get_added_tokens_decoder().values()}
    inner.add_special_tokens([text for text in named.values() if text not in added])

    def reference() -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=inner, **by_role)

    return PlainTokenizer(inner, by_role, reference)


def with_start_token(template: str, tokens: Tokens) -> str:
    """llama.cpp puts the start token before a chat as before any prompt, so some templates leave
    it out. Here they write it."""
    if tokens.start is None or "bos_token" in template or tokens.texts[tokens.start] in template:
        return template
    return _WRITE_START + template


def templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """The chat template, or several by name."""
    stored, tokens = stored_templates(metadata), Tokens(metadata)
    named = {name: with_start_token(text, tokens) for name, text in stored.items()}
    return named["default"] if named.keys() == {"default"} else named or None


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    """Of two tokens with one text, the first counts."""
    return dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))


def _merges(own: Mapping[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in own.get("merges", ()))
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _byte_level(tokens: Sequence[str], own: Mapping[str, Any], cut: str) -> tokenizers.Tokenizer:
    model = models.BPE(_vocabulary(tokens), _merges(own), ignore_merges=cut in _WHOLE_WORDS)
    inner, pattern = tokenizers.Tokenizer(model), _CUTS[cut]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=pattern in (_GPT2, _DIGITS)
    )
    inner.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    inner.decoder = decoders.ByteLevel()
    if cut in _COMPOSING:
        inner.normalizer = normalizers.NFC()
    return inner


def _sentencepiece(
    tokens: Sequence[str], types: Sequence[int], own: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring token."""
    vocabulary = _vocabulary(tokens)
    if own["model"] == "llama":
        ranked = (
            tokens[i]
            for i in (-own["scores"][: len(tokens)]).argsort(kind="stable")
            if types[i] == NORMAL
        )
        pairs = ((text[:at], text[at:]) for text in ranked for at in range(1, min(len(text), 64)))
        merges = [
            (left, right) for left, right in pairs if left in vocabulary and right in vocabulary
        ]
    else:
        merges = _merges(own)
    unknown = next(
        (text for text, each in zip(tokens, types, strict=True) if each == UNKNOWN), None
    )
    inner = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    spaced = bool(own.get("add_space_prefix", own["model"] == "llama"))
    inner.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * spaced, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * spaced])
    return inner
