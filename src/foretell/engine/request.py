"""What one generation asks for, checked."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from foretell.chat.parser import Expectation, ReplyParser
from foretell.core.protocols import Grammar, Parser
from foretell.core.sampling import Sampling
from foretell.core.sequence import Conversation

_PLAIN = partial(ReplyParser, Expectation())


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: tuple[int, ...]
    chat: Conversation | None = None  # that the prompt was rendered from
    max_tokens: int  # at least 1, and within the context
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
    score_prompt: bool = False  # log-probabilities for the prompt's tokens too
    trace: bool = False
    tags: Mapping[int, str] = field(default_factory=dict)  # special tokens that are read as text
    parser: Callable[[Sequence[str]], Parser] = _PLAIN  # from the stop strings
    grammar: Callable[[Parser], Grammar] | None = None
    decode: Callable[[str], object] | None = None  # the answer into `Result.parsed`
    scope: Hashable = None  # it shares caches only with requests that have the same
