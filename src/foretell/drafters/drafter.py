"""What the loop asks of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

from foretell.core.context import Context
from foretell.core.protocols import Logits
from foretell.drafters.proposal import Proposal


@dataclass(frozen=True, slots=True)
class Prices:
    """What the budget charges this round."""

    rate: float  # tokens that a second is worth
    floor: float  # the least chance for which a row of the target's pass is worth having
    pass_seconds: float  # of a plain pass
    row_seconds: float  # of one more prompt token


class Drafter:
    """Whatever it guesses, the text is the same. Only `extend` has to be written."""

    def extend(self, proposals: Sequence[Proposal], prices: Prices) -> bool:
        """Vote on some nodes' children. It is called until it returns False for nothing done."""
        raise NotImplementedError

    def read(self, context: Context, length: int, prices: Prices) -> None:
        """The target has run the first `length` tokens of a prompt."""

    def observe(self, proposal: Proposal, logits: Logits, prices: Prices) -> None:
        """The proposal has been verified, and its context holds the round's tokens."""

    def release(self, context: Context) -> None:
        """The sequence is over, perhaps in the middle of a round."""

    def forget(self) -> None:
        """Drop all that it remembers of finished sequences' text."""
