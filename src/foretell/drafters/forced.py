"""Text that a grammar forces is a draft for nothing."""

from foretell.core.sequence import SequenceState
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Proposal

_AS_SURE_AS = 16  # a copy after so many matched tokens; the target may still split the text its way


class ForcedDrafter(Drafter):
    fixed = True

    def __init__(self) -> None:
        self.sources = (Source("grammar"),)

    def serves(self, sequence: SequenceState) -> bool:
        return sequence.grammar is not None

    def extend(self, proposal: Proposal, floor: float) -> None:
        (source,), grammar = self.sources, proposal.sequence.grammar
        if grammar and not any(source in node.votes for node in proposal.root.children.values()):
            proposal.vote_for_copy(source, grammar.forced()[:MOST_ROWS], _AS_SURE_AS, floor)
