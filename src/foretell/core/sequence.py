"""The state of a sequence in progress, which drafters may read."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foretell.core.protocols import Grammar
from foretell.core.sampling import Sampler


@dataclass(frozen=True)
class Conversation:
    """A chat before its template, so that a draft can see it in a template of its own."""

    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    begun: str = ""  # the start of the answer, written on the model's behalf


@dataclass(eq=False, slots=True)
class SequenceState:
    tokens: list[int]  # the prompt, then the output; only ever appended to
    prompt_length: int
    limit: int  # the most tokens that it may come to hold
    ends: frozenset[int]
    vocab_size: int  # the target's
    sampler: Sampler
    ratio_test: bool = False  # a model drafter samples its tokens, for the rejection rule
    traced: bool = False
    chat: Conversation | None = None
    prediction: tuple[int, ...] = ()
    grammar: Grammar | None = None
    scope: Hashable = None  # caches and learned text are shared only where this is equal
    instructions: int = 0  # of its first tokens, those that no user or tool gave
    passes: int = 0  # of the target, after the prompt's

    # The rejection rule's three sources of chance must be independent, within a round and
    # across rounds. Stream 0 is the target's.
    @property
    def draft_stream(self) -> int:
        return 1 + 2 * self.passes

    @property
    def test_stream(self) -> int:
        return 2 + 2 * self.passes
