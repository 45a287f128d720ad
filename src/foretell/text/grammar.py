"""`response_format`, enforced by llguidance."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.text.schemas import check_depth
from foretell.text.tokenizer import Tokenizer

MOST_SCHEMA_CHARACTERS = 65_536


class JsonGrammar:
    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.logical_not(np.unpackbits(bits, count=self._vocab_size, bitorder="little"))

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise ForetellError(f"the schema in response_format cannot be followed: {cause}")


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._ends = ends

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Each token's exact bytes. It takes about a second to build."""
        from llguidance.hf import from_tokenizer

        inner = self._tokenizer.inner
        with explained(f"cannot read the bytes of {self._tokenizer.name}'s tokens"):
            return from_tokenizer(
                inner, max(self._vocab_size, len(inner)), sorted(self._ends) or None
            )

    def compile(self, response_format: object) -> Callable[[], JsonGrammar] | None:
        """What makes the grammar of each output; None for free text."""
        match response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return self._follow({"type": "object"})
            case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
                return self._follow(schema)
        expected = 'of the type "text", "json_object", or "json_schema" with json_schema.schema'
        raise checks.refusal("response_format", expected, response_format)

    def _follow(self, schema: Mapping[str, Any]) -> Callable[[], JsonGrammar]:
        with explained("the schema in response_format is not valid"):
            text = json.dumps(schema)
            if len(text) > MOST_SCHEMA_CHARACTERS:
                raise ValueError(f"it is longer than {MOST_SCHEMA_CHARACTERS} characters")
            check_depth(json.loads(text))
            # With free white space, a small model can write nothing else until it runs out.
            grammar = LLMatcher.grammar_from_json_schema(
                text,
                overrides={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                },
            )
        start = LLMatcher(self.vocabulary, grammar, log_level=0)
        JsonGrammar(start, self._vocab_size).forbidden()  # raises if it cannot even begin
        return lambda: JsonGrammar(start.deep_copy(), self._vocab_size)
