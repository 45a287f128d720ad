"""Grammars that an output is held to, enforced by llguidance."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.text.forcing import NO_FORCING, Lookahead, allowed_tokens
from foretell.text.schemas import MOST_DEPTH, check_depth
from foretell.text.vocabulary import Vocabulary

MOST_SCHEMA_CHARACTERS = 65_536  # and of a regular expression or a grammar
_MOST_RULES = 20_000
# With free white space, a small model can write nothing else until it runs out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


def literal(text: str) -> str:
    """A lexeme for each character. The lexer is greedy and never backs up, so of two whole texts
    that begin alike it could follow the wrong one."""
    return " ".join(map(_lexeme, text)) or _lexeme("")


def _lexeme(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _bounded(text: str) -> str:
    if len(text) > MOST_SCHEMA_CHARACTERS:
        raise ValueError(f"it is longer than {MOST_SCHEMA_CHARACTERS} characters")
    return text


class Lark:
    """A grammar being written, in llguidance's Lark. Each method returns the name of a rule."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}
        self._others: list[dict[str, Any]] = []  # grammars that the rules refer to

    def name(self) -> str:
        """For a rule that refers to itself."""
        if len(self._rules) > _MOST_RULES:
            raise ForetellError("the schemas are too large to be enforced")
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules[name] = f"{name}{options}: {body}"
        return name

    def rule(self, body: str) -> str:
        return self.define(self.name(), body)

    def choice(self, texts: Iterable[str]) -> str:
        return self.rule(" | ".join(map(_lexeme, texts)))

    def any_text(self) -> str:
        return self.rule(r"/(.|\n)*/")

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.define(self.name(), rf"/(.|\n)*/ {literal(end)}", "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        with explained("the schema is not valid"):
            own = json.loads(_bounded(json.dumps(schema)))
            check_depth(own)
        return self._refer({"json_schema": own | {"x-guidance": _JSON_OPTIONS}})

    def response_format(self, given: object) -> str | None:
        """None for free text."""
        with explained("the response_format is not valid"):
            match given:
                case None | {"type": "text"}:
                    return None
                case {"type": "json_object"}:
                    return self.json({"type": "object"})
                case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
                    return self.json(schema)
                case {"type": "regex", "regex": str(pattern)}:
                    return self._refer(
                        *json.loads(LLMatcher.grammar_from_regex(_bounded(pattern)))["grammars"]
                    )
                case {"type": "choice", "choice": [_, *_] as texts} if all(
                    isinstance(text, str) for text in texts
                ):
                    _bounded("".join(texts))
                    return self.choice(texts)
                case {"type": "grammar", "grammar": str(text)}:
                    return self._refer({"lark_grammar": _checked_grammar(text)})
        kinds = '"text", "json_object", "json_schema", "regex", "choice" or "grammar"'
        raise checks.refusal("response_format", f"of the type {kinds}, with its field", given)

    def finish(self, start: str) -> str:
        text = "\n".join([NO_FORCING, f"start: {start}", *self._rules.values()])
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._others]})

    def _refer(self, grammar: dict[str, Any]) -> str:
        self._others.append(grammar | {"name": f"g{len(self._others)}"})
        return self.rule(f"@{self._others[-1]['name']}")


def _checked_grammar(text: str) -> str:
    """From GBNF or Lark. The compiler recurses through its rules, as through a schema."""
    lark: str = any_to_lark(_bounded(text))
    if re.search(r"%\s*(json|lark)", lark):
        raise ValueError("a grammar cannot hold a schema or another grammar")
    if lark.count("\n") > MOST_DEPTH:
        raise ValueError(f"it has more than {MOST_DEPTH} lines")
    return lark


class Matcher:
    """A Grammar."""

    def __init__(self, inner: LLMatcher, lookahead: Lookahead, vocab_size: int) -> None:
        self._inner = inner
        self._lookahead = lookahead
        self._vocab_size = vocab_size
        self._recent: list[int] = []  # the last token
        self._forced: list[int] = []
        self._allowed: NDArray[np.bool_] | None = None  # once it is known for the next token

    @property
    def complete(self) -> bool:
        return self._inner.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        if forced := self.forced():
            return np.not_equal(np.arange(self._vocab_size), forced[0])
        assert self._allowed is not None
        return ~self._allowed[: self._vocab_size]

    def forced(self) -> list[int]:
        if not self._forced and self._allowed is None:
            self._allowed = allowed_tokens(self._inner)
            self._check()
            self._forced = self._lookahead.forced(self._inner, self._allowed, self._recent)
        return self._forced

    def advance(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        self._recent, self._allowed = [token], None

    def _check(self) -> None:
        if self._inner.is_error():
            cause = self._inner.get_error().partition("\n")[0]
            raise ForetellError(f"the schema or grammar cannot be followed: {cause}")


@dataclass(frozen=True)
class Compiled:
    start: LLMatcher
    lookahead: Lookahead
    vocab_size: int
    warnings: Mapping[str, str]

    def __call__(self, parser: object = None) -> Matcher:
        """The grammar of one output. It has no use for that output's parser."""
        return Matcher(self.start.deep_copy(), self.lookahead, self.vocab_size)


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
        self._vocab_size = vocab_size
        size = max(vocab_size, len(vocabulary.tokenizer.inner))
        # A model with no end token gets one that it cannot write.
        known = sorted(end for end in ends if end < size) or [size]
        with explained(f"cannot read the bytes of {vocabulary.tokenizer.name}'s tokens"):
            tokens = _Tokens(vocabulary, size + 1, known[0], tags)
            self._tokens = LLTokenizer(tokens, eos_token=known)
        self._lookahead = Lookahead(self._tokens, tokens.tokens)

    def compile(self, lark: Lark, start: str) -> Compiled:
        with explained("the schema or grammar is not valid"):
            matcher = LLMatcher(self._tokens, lark.finish(start), log_level=0)
        Matcher(matcher, self._lookahead, self._vocab_size).forced()  # raises if it cannot begin
        skipped = [each for each in matcher.get_grammar_warnings() if "oneOf" not in each]
        warnings = {"schema": "not enforced: " + "; ".join(skipped)} if skipped else {}
        return Compiled(matcher, self._lookahead, self._vocab_size, warnings)
