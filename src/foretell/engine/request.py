"""What one generation asks for, checked."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from foretell.core.protocols import Grammar, Parser
from foretell.core.results import Progress
from foretell.core.sampling import Sampling
from foretell.core.sequence import Conversation
from foretell.drafters.drafter import Drafter


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: tuple[int, ...]
    chat: Conversation | None = None  # that the prompt was rendered from
    instructions: int = 0  # of a chat's tokens, those before any that a user or a tool gave
    user_end: int = 0  # and those to the end of its latest user's turn
    parser: Callable[[Sequence[str]], Parser]  # from the stop strings
    drafters: Sequence[Drafter] = ()
    max_tokens: int = 1  # at least 1, and within the context
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    choice: int = 0  # which of several answers from one seed
    ends: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    continues_prompt: bool = False  # its text follows the prompt's, leading space and all
    rejection: bool = False
    prediction: tuple[int, ...] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    score_from: int = 0  # unless 0, the first of the prompt's tokens to be given log-probabilities
    trace: bool = False
    tags: Mapping[int, str] = field(default_factory=dict)  # special tokens that are read as text
    grammar: Callable[[Parser], Grammar] | None = None
    decode: Callable[[str], object] | None = None  # the answer into `Result.parsed`
    scope: Hashable = None  # it shares caches only with requests that have the same
    on_prefill: Callable[[Progress], None] | None = None  # called on the scheduler's thread
