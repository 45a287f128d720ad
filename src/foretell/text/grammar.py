"""Grammars that an output is held to, enforced by llguidance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from foretell.core.errors import ForetellError, explained
from foretell.text.forcing import Lookahead, allowed_tokens
from foretell.text.lark import MOST_MEMBERS, Lark
from foretell.text.vocabulary import Vocabulary

_LIMITS = LLParserLimits(max_items_in_row=5 * MOST_MEMBERS)  # an optional member takes up to four


class Matcher:
    """A Grammar."""

    def __init__(self, inner: LLMatcher, lookahead: Lookahead, lengths: NDArray[np.int_]) -> None:
        self._inner = inner
        self._lookahead = lookahead
        self._lengths = lengths
        self._recent: list[int] = []  # the last token
        self._forced: list[int] | None = None  # once it is known
        self._allowed: NDArray[np.bool_] | None = None  # once it is known for the next token

    @property
    def complete(self) -> bool:
        return self._inner.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        """Forced text comes in the tokenizer's tokens, unless the model prefers a longer one."""
        forbidden = ~self._mask()[: len(self._lengths)]
        if forced := self.forced():
            forbidden |= self._lengths < self._lengths[forced[0]]
        return forbidden

    def forced(self) -> list[int]:
        if self._forced is None:
            found = self._lookahead.forced(self._inner, self._mask(), self._recent)
            self._forced = list(takewhile(lambda token: token < len(self._lengths), found))
        return self._forced

    def advance(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()
        first, *rest = self._forced or [-1]
        self._forced = rest if rest and token == first else None
        self._recent, self._allowed = [token], None

    def _mask(self) -> NDArray[np.bool_]:
        if self._allowed is None:
            self._allowed = allowed_tokens(self._inner)
            self._check()
        return self._allowed

    def _check(self) -> None:
        if self._inner.is_error():
            cause = self._inner.get_error().partition("\n")[0]
            raise ForetellError(f"the schema or grammar cannot be followed: {cause}")


@dataclass(frozen=True)
class Compiled:
    start: LLMatcher
    lookahead: Lookahead
    lengths: NDArray[np.int_]  # in bytes, of each token that the model can write
    encode: Callable[[str], list[int]]

    def accepts(self, text: str) -> bool:
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def __call__(self, parser: object = None) -> Matcher:
        """The grammar of one output. It has no use for that output's parser."""
        return Matcher(self.start.deep_copy(), self.lookahead, self.lengths)


class _Tokens(TokenizerWrapper):
    """The vocabulary for llguidance, in which added tokens and a format's tags are just text."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end: int, tags: Mapping[int, str]
    ) -> None:
        pieces = (tags.get(token, "").encode() or vocabulary.piece(token) for token in range(size))
        self.tokens = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = end, None, []
        self.is_tokenizer_wrapper = True
        self._vocabulary, self._tags = vocabulary, tags

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode_spelling(text, self._tags)


class Grammars:
    """Compiles grammars for one model. It takes about a second to build."""

    def __init__(
        self, vocabulary: Vocabulary, vocab_size: int, ends: frozenset[int], tags: Mapping[int, str]
    ) -> None:
        size = max(vocab_size, len(vocabulary.tokenizer.inner))
        # A model with no end token gets one that it cannot write.
        known = sorted(end for end in ends if end < size) or [size]
        with explained(f"cannot read the bytes of {vocabulary.tokenizer.name}'s tokens"):
            tokens = _Tokens(vocabulary, size + 1, known[0], tags)
            self._tokens = LLTokenizer(tokens, eos_token=known)
        self._lookahead = Lookahead(self._tokens, tokens.tokens)
        self._lengths = np.array([len(piece) for piece in tokens.tokens[:vocab_size]])

    def compile(self, lark: Lark, start: str) -> Compiled:
        with explained("the schema or grammar is not valid"):
            matcher = LLMatcher(self._tokens, lark.finish(start), log_level=0, limits=_LIMITS)
        Matcher(matcher, self._lookahead, self._lengths).forced()  # raises if it cannot begin
        return Compiled(matcher, self._lookahead, self._lengths, self._tokens.tokenize_str)
