"""What each drafter has gained and spent in one request. This is what bounds the regret."""

from collections.abc import Sequence
from dataclasses import dataclass

from foretell.core import tuning
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import ModelDrafter
from foretell.drafters.proposal import Proposal


@dataclass
class Account:
    allowance: float  # the share of the request's plain time that the drafter may lose
    seconds: float = 0.0  # saved, less those spent
    lead: int = 0  # positive if a guess of its was accepted in over a third of its rounds

    @property
    def credit(self) -> float:
        """Passes that it may lose beyond its allowance."""
        return tuning.CREDIT_PASSES if self.lead > 0 else 0.0


class Accounts(dict[Drafter, Account]):
    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.prefill_seconds = 0.0  # the request's share of the rounds that read its prompt
        self._models = [drafter for drafter in drafters if isinstance(drafter, ModelDrafter)]
        for drafter in drafters:
            if drafter in self._models:
                self[drafter] = Account(tuning.MODEL_ALLOWANCE / len(self._models))
            else:  # it has half of the models' too, if there are none
                spare = 0 if self._models else tuning.MODEL_ALLOWANCE / 2
                self[drafter] = Account(tuning.LOOKUP_ALLOWANCE + spare)
        self._owners = {source: self[drafter] for drafter in drafters for source in drafter.sources}

    def settle(self, proposal: Proposal, pass_seconds: float, row_seconds: float) -> None:
        """Charges a row for each verified node, and credits a pass for each accepted one. The
        drafters that guessed a node share both."""
        for node in proposal.nodes[1:]:
            if node in proposal.rows:
                gain = pass_seconds * (node in proposal.reached) - row_seconds
                for source in node.votes.keys() & self._owners.keys():
                    self._owners[source].seconds += gain / len(node.votes)
        right = {source for node in proposal.reached for source in node.votes}
        for drafter in self._models:
            if drafter.has_guessed(proposal.sequence):
                self[drafter].lead += -1 if right.isdisjoint(drafter.sources) else 2
