"""What the loop asks of a back end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from foretell.core.results import Part
from foretell.core.sampling import Draw, Floats
from foretell.core.tree import Tree


class Reusable(Protocol):
    """What the prefix cache needs of a cache."""

    @property
    def length(self) -> int:
        """Tokens kept; pending nodes do not count."""

    @property
    def nbytes(self) -> int: ...

    def reusable(self, length: int) -> int:
        """The most tokens, up to `length`, that `truncate` and `fork` accept.

        It is fewer where a sliding window has dropped the keys that the next token would need,
        and where a recurrent state was not saved.
        """

    def truncate(self, length: int) -> None:
        """Drop the pending nodes and all but the first `length` tokens."""

    def fork(self, length: int) -> Self:
        """An independent cache that holds this one's first `length` tokens."""


class Cache(Reusable, Protocol):
    """One sequence's KV cache. The nodes of a pass are pending until `keep`."""

    def growth(self, length: int) -> int:
        """The most bytes that it would allocate to hold `length` tokens and pending nodes."""

    def keep(self, path: Sequence[int]) -> None:
        """Keep these pending nodes, a path from a root downwards, and drop the others."""

    def checkpoint(self) -> None:
        """Keep the present length reusable, however far the sequence goes on."""

    def pin(self, lengths: Sequence[int]) -> None:
        """Name the lengths that matter most, in place of any named before. A sliding window keeps
        what they need, and checkpoints there are never dropped for others."""


@runtime_checkable
class Storable(Cache, Protocol):
    """A cache made of blocks. A block has the keys and values of the page that starts at `begin`,
    or the recurrent state there. It depends on no later token."""

    PAGE: int  # tokens

    @property
    def block_bytes(self) -> list[int]:
        """For each of its states."""

    def blocks(self, length: int, held: int) -> list[tuple[int, int]]:
        """The state and the beginning of each block that it needs to go on after `length` tokens,
        apart from those that the first `held` tokens fill."""

    def block(self, state: int, begin: int) -> Any:
        """A copy, whose `bytes` are zeros for all but kept tokens. They may be written to."""

    def restore(self, length: int, blocks: Sequence[Any]) -> None:
        """Go on to `length` tokens, with the blocks that it lacks."""


class Ranking(NamedTuple):
    """Tokens by processed logit plus temperature times noise, best first. The first is the draw."""

    tokens: list[int]
    scores: list[float]


class Logits(Protocol):
    """A row for each scored node of a step. The rows stay where the model computed them."""

    @property
    def hidden(self) -> Mapping[int, Floats]:
        """For each tap of the pass, the hidden states of all the step's nodes."""

    def rank(self, rows: Sequence[int], draws: Sequence[Draw], count: int) -> list[Ranking]:
        """For each row, up to `count` of the tokens that its draw allows."""

    def logprobs(self, row: int, tokens: Sequence[int]) -> list[float]:
        """The model's own, before any sampling setting."""

    def distribution(self, row: int, draw: Draw) -> Floats:
        """The chance that the draw gives each token of the vocabulary."""


class Grammar(Protocol):
    """Which tokens may come next in one output."""

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""

    def forbidden(self) -> NDArray[np.bool_] | None:
        """A new mask over the vocabulary, or None if any token may come."""

    def forced(self) -> list[int]:
        """Tokens that spell the only text that can come next."""

    def advance(self, token: int) -> None: ...


class Parser(Protocol):
    """Splits one reply into reasoning, content and calls."""

    may_reason: bool  # its reasoning could still begin
    reasoning: bool  # it is inside its reasoning
    complete: bool  # nothing more may follow
    stopped: str | None  # the stop string that ended its answer
    held: int  # of the last characters pushed, those that are or may yet be part of a stop string
    fault: str | None  # why the reply is not whole, or breaks a tool's schema

    @property
    def answer(self) -> str:
        """The content so far, without any reasoning."""

    def push(self, text: str, *, last: bool) -> list[Part]: ...


class Step(NamedTuple):
    cache: Cache
    tree: Tree
    scored: int  # how many of the tree's last nodes need logits; the rest skip the output layer
    # A mask of the tokens that need logits. A back end may give others the lowest possible.
    shortlist: NDArray[np.bool_] | None = None


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context(self) -> int:
        """How many positions it can run."""

    @property
    def device(self) -> str:
        """Models on one device share its memory."""

    @property
    def weight_bytes(self) -> int:
        """What one pass reads."""

    @property
    def takes_trees(self) -> bool:
        """Whether pending nodes may branch. If not, they must form a chain."""

    @property
    def is_recurrent(self) -> bool:
        """Whether its caches can go back only to their checkpoints."""

    @property
    def is_dense(self) -> bool:
        """Whether they can go back to any token: no layer is recurrent, or drops keys."""

    @property
    def cache_bytes(self) -> int:
        """What all its caches hold. Memory that they share counts once. Any thread may ask."""

    def free_memory(self) -> int:
        """Bytes that its device could still give."""

    def new_cache(self) -> Cache: ...

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> Sequence[Logits]:
        """Run every step's nodes, and leave them pending in its cache.

        `taps` are layers whose incoming hidden states are wanted; one past the last layer is the
        final norm's output, as in transformers. Only the native back end has them.
        """


@runtime_checkable
class HeadCache(Cache, Protocol):
    """A trained head's cache. Its length counts the tokens whose hidden states it has been given.

    The head reads each state together with the token after it.
    """

    @property
    def first(self) -> int:
        """The position of the first state that it holds."""

    @property
    def unread(self) -> int:
        """States that the head has not run yet."""

    def add(self, target: Cache, logits: Logits, nodes: Sequence[int]) -> None:
        """Take the states of these pending nodes of the target, which it is about to keep."""

    def restart(self, count: int) -> None:
        """Forget all that was read, and all but the last `count` states."""


@runtime_checkable
class BlockCache(Cache, Protocol):
    """A block head's cache. Its length counts the tokens whose hidden states it has been given."""

    @property
    def first(self) -> int:
        """The position of the first state that it holds."""

    def write_keys(self) -> Cache:
        """Make keys of any states that wait. Returns those of all the tokens from `first` on."""

    def add(self, target: Cache, logits: Logits, nodes: Sequence[int]) -> None:
        """Take the states of these pending nodes of the target, which it is about to keep."""

    def restart(self, position: int) -> None:
        """Forget all, and go on from there."""


class Slots(Logits, Protocol):
    """What a block head makes of its slots, each of which may depend on the token before it."""

    def after(self, slots: Sequence[int], tokens: Sequence[int]) -> tuple[Logits, Sequence[int]]:
        """Logits, and the row of each slot after its token."""

    def confidences(self, slots: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """The log odds that each one's best guess is right, or nothing if the head does not say."""
