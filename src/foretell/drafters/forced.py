"""Text that a grammar forces is a draft for nothing."""

from collections.abc import Sequence

from foretell.drafters.drafter import Drafter, Prices
from foretell.drafters.proposal import MOST_ROWS, Proposal

SOURCE = "grammar"
_AS_SURE_AS = 16  # a copy after so many matched tokens; the target may still split the text its way


class ForcedDrafter(Drafter):
    def extend(self, proposals: Sequence[Proposal], prices: Prices) -> bool:
        for proposal in proposals:
            grammar, guesses = proposal.context.grammar, proposal.root.children.values()
            if grammar and not any(node.voted_by(SOURCE) for node in guesses):
                proposal.vote_for_copy(SOURCE, grammar.forced()[:MOST_ROWS], _AS_SURE_AS)
        return False
