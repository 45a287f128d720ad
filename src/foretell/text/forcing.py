"""Finds the text that a grammar forces, a bounded stretch at a time.

llguidance's own search runs to the end of the forced text, which a few characters of grammar can
put a billion bytes away, and tokenizes all of it again for each mask. So it is switched off.
"""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

NO_FORCING = '%llguidance {"no_forcing": true}'  # a line of Lark
_MOST_BYTES = 256  # in one stretch: most of a round's rows, for a few milliseconds
_SPECIAL = 0xFF  # begins llguidance's spelling of a token that has no text


def allowed_tokens(matcher: LLMatcher) -> NDArray[np.bool_]:
    """For each of the matcher's tokens, and padded to a multiple of 32."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, bitorder="little").view(np.bool_)


class Lookahead:
    """Serves all the grammars of one model."""

    def __init__(self, tokenizer: LLTokenizer, pieces: Sequence[bytes]) -> None:
        """`pieces` has each token's bytes, as the tokenizer was given them."""
        self._tokenizer = tokenizer
        self._first_bytes = np.array([piece[0] for piece in pieces], np.uint8)
        self._byte_tokens = {p[0]: token for token, p in enumerate(pieces) if len(p) == 1}
        self._byte_tokens.pop(_SPECIAL, None)

    def forced(
        self, matcher: LLMatcher, allowed: NDArray[np.bool_], recent: list[int]
    ) -> list[int]:
        """The tokens that must come next, cut as the model's tokenizer would after `recent` ones.

        `allowed` is the matcher's present mask. Tokens that later text could join are left out.
        """
        if self._only_byte(allowed) is None:
            return []
        ahead, text = matcher.deep_copy(), bytearray()
        while len(text) < _MOST_BYTES and (byte := self._only_byte(allowed)) is not None:
            text.append(byte)
            ahead.consume_token(self._byte_tokens[byte])
            allowed = allowed_tokens(ahead)
        return self._cut(bytes(text), matcher, recent)

    def _cut(self, text: bytes, matcher: LLMatcher, recent: list[int]) -> list[int]:
        tokenizer = self._tokenizer
        if tokenizer.decode_bytes(tokenizer.tokenize_bytes(text)) != text:
            return []  # its normalizer changes this text, so the model chooses the tokens
        tokens = tokenizer.tokenize_partial(text, recent)[0]
        return tokens[: matcher.validate_tokens(tokens)]

    def _only_byte(self, allowed: NDArray[np.bool_]) -> int | None:
        """The byte with which every allowed token begins, if it is a token by itself."""
        allowed = allowed[: len(self._first_bytes)]
        byte = int(self._first_bytes[allowed.argmax()])
        if byte not in self._byte_tokens or (allowed & (self._first_bytes != byte)).any():
            return None
        return byte
