"""Several drafters as one."""

from collections.abc import Sequence

from foretell.core.context import Context
from foretell.core.protocols import Logits
from foretell.drafters.calibration import Calibration
from foretell.drafters.drafter import Drafter, Prices
from foretell.drafters.proposal import Proposal


class Team(Drafter):
    """Give the cheapest first. A drafter runs only when those before it have nothing to add, so a
    draft model checks their guesses in the same step as its own, and they extend its guesses."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self._calibration = Calibration()

    def new_proposal(self, context: Context) -> Proposal:
        return Proposal(context, self._calibration)

    def extend(self, proposals: Sequence[Proposal], prices: Prices) -> bool:
        return any(drafter.extend(proposals, prices) for drafter in self._drafters)

    def read(self, context: Context, length: int, prices: Prices) -> None:
        for drafter in self._drafters:
            drafter.read(context, length, prices)

    def observe(self, proposal: Proposal, logits: Logits, prices: Prices) -> None:
        proposal.learn()
        for drafter in self._drafters:
            drafter.observe(proposal, logits, prices)

    def release(self, context: Context) -> None:
        for drafter in self._drafters:
            drafter.release(context)

    def forget(self) -> None:
        for drafter in self._drafters:
            drafter.forget()
