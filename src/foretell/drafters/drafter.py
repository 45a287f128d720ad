"""What the policy asks of a drafter. A drafter only guesses, and cannot change the text."""

from collections.abc import Sequence

from foretell.core.protocols import Cache, Logits
from foretell.core.sequence import SequenceState
from foretell.drafters.calibration import Source
from foretell.drafters.proposal import Proposal


class Drafter:
    """A subclass must implement `extend`. The other methods are optional.

    Text that it learns from one sequence may serve only sequences of an equal `scope`, since the
    counts of drafted and accepted tokens would give it away.
    """

    sources: tuple[Source, ...] = ()  # of its votes
    fixed = False  # the user set its length or gave its text, so it is asked whatever it costs
    taps: tuple[int, ...] = ()  # the target's hidden states that it needs

    def serves(self, sequence: SequenceState) -> bool:
        """If not, it takes no part in the sequence."""
        return True

    def extend(self, proposal: Proposal, floor: float) -> None:
        """Vote on some nodes' children. A guess with a chance below `floor` will not be verified.

        It is called again whenever a draft model has added to the tree.
        """

    def receive(
        self, sequence: SequenceState, target: Cache, logits: Logits, nodes: Sequence[int]
    ) -> None:
        """The target is about to keep these pending nodes, of a prompt or of an answer."""

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        """The proposal has been verified, and its sequence holds the round's tokens."""

    def store(self, sequence: SequenceState, length: int, seconds: float) -> None:
        """The target's cache of so many tokens, which take so long to read, goes to disk."""

    def release(self, sequence: SequenceState) -> None:
        """The sequence is over, perhaps in the middle of a round."""

    def forget(self) -> None:
        """Drop all that it remembers of finished sequences' text."""
