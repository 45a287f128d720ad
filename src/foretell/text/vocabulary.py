"""A tokenizer as a map between tokens and bytes, for text that may begin or end anywhere."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import tokenizers

from foretell.core.errors import explained
from foretell.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # as the surrogateescape handler decodes them
_LONGEST_CHARACTER = 4  # bytes


def _byte_level_table() -> dict[int, int]:
    """For str.translate: from each character of a byte-level vocabulary to its byte.

    Printable bytes stand for themselves, and the others take the code points from 256 on.
    """
    alphabet = set(map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    return dict(enumerate((byte for byte in range(256) if byte not in alphabet), 256))


def _components(node: Any) -> Iterator[dict[str, Any]]:
    """A tokenizer's normalizer, pre-tokenizer or decoder, and any inside it."""
    if isinstance(node, dict):
        yield node
        for value in node.values():
            for each in value if isinstance(value, list) else ():
                yield from _components(each)


def _settings(whole: tokenizers.Tokenizer) -> dict[str, Any]:
    """As in tokenizer.json, but with an empty model: a large one would take a second to copy."""
    shell = tokenizers.Tokenizer(tokenizers.models.BPE())
    for name in ("normalizer", "pre_tokenizer", "decoder"):
        if (part := getattr(whole, name)) is not None:
            setattr(shell, name, part)
    return dict(json.loads(shell.to_str()))


def _for_fragments(whole: tokenizers.Tokenizer, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """A tokenizer that adds no leading space and reads no control token."""
    for part in (*_components(settings["normalizer"]), *_components(settings["pre_tokenizer"])):
        match part.get("type"):
            case "Prepend":
                part |= {"type": "Sequence", "normalizers": []}
            case "Strip":
                part["strip_left"] = part["strip_right"] = False
            case "Metaspace":
                part["prepend_scheme"] = "never"
            case "ByteLevel":
                part["add_prefix_space"] = False
    inner = tokenizers.Tokenizer.from_str(json.dumps(settings))
    inner.model = whole.model
    inner.add_tokens(list(whole.get_added_tokens_decoder().values()))
    inner.encode_special_tokens = True
    return inner


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        with explained(f"cannot read the bytes of {tokenizer.name}'s tokens"):
            whole = tokenizer.inner.backend_tokenizer
            settings = _settings(whole)
            self._inner = _for_fragments(whole, settings)
            parts = (*_components(settings["decoder"]), *_components(settings["pre_tokenizer"]))
            table = _byte_level_table() if any(p.get("type") == "ByteLevel" for p in parts) else {}
            ordinary = self._inner.get_vocab(with_added_tokens=False).items()
            self._pieces = {token: _bytes_of(text, table) for text, token in ordinary}
        added = whole.get_added_tokens_decoder().items()
        self._added_ids = {self._inner.token_to_id(each.content): token for token, each in added}
        self.controls = {token: each.content for token, each in added if each.special}
        self._pieces |= {token: each.content.encode() for token, each in added}
        self._pieces |= dict.fromkeys(self.controls, b"")
        self.tokens = {piece: token for token, piece in self._pieces.items() if piece}

    def piece(self, token: int) -> bytes:
        """Empty for a control token, and for an id that only pads the output layer."""
        return self._pieces.get(token, b"")

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def encode(self, data: bytes) -> list[int]:
        return self.encode_with_starts(data)[0]

    def encode_spelling(self, text: str, controls: Mapping[int, str]) -> list[int]:
        """Encodes text, reading spellings of these control tokens as those tokens."""
        present = {spelled: token for token, spelled in controls.items() if spelled in text}
        longest_first = sorted(present, key=len, reverse=True)
        pieces = (
            re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if present else [text]
        )
        encoded = ([present[p]] if p in present else self.encode(p.encode()) for p in pieces)
        return [token for tokens in encoded for token in tokens]

    def spelled(self, token: int) -> bytes:
        """The bytes of any token, including a control token."""
        return self.piece(token) or self.controls.get(token, "").encode()

    def encode_with_starts(self, data: bytes) -> tuple[list[int], list[int]]:
        """The tokens, and the offset of each in `data`. Tokens within one character share its own.

        The offsets hold even where the tokenizer changes the text or cannot spell it.
        """
        tokens: list[int] = []
        starts: list[int] = []
        at = 0
        for index, text in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            raw = text.encode(errors="surrogateescape")
            if index % 2:
                stray = self._longest_matches(raw)
                tokens += stray
                starts += [at] * len(stray)
            elif text:
                encoding = self._inner.encode(text, add_special_tokens=False)
                tokens += [self._added_ids.get(token, token) for token in encoding.ids]
                offsets = [*accumulate((len(each.encode()) for each in text), initial=at)]
                starts += [offsets[start] for start, _ in encoding.offsets]
            at += len(raw)
        return tokens, starts

    def _longest_matches(self, raw: bytes) -> list[int]:
        """For bytes that make no whole character. One that no token spells is left out."""
        tokens, at = [], 0
        while at < len(raw):
            pieces = (raw[at : at + size] for size in range(_LONGEST_CHARACTER, 0, -1))
            piece = next((piece for piece in pieces if piece in self.tokens), None)
            if piece:
                tokens.append(self.tokens[piece])
            at += len(piece) if piece else 1
        return tokens


def _bytes_of(text: str, byte_level: dict[int, int]) -> bytes:
    if byte_level:
        return text.translate(byte_level).encode("latin-1", "ignore")
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace("▁", " ").encode()
