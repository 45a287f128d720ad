"""Drafts with no model: suffix matches in the text so far, and recycled successors."""

from dataclasses import dataclass, field

from foretell.core.protocols import Logits
from foretell.core.sampling import GREEDY
from foretell.core.sequence import SequenceState
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Node, Proposal
from foretell.drafters.recycling import SUCCESSORS, SuccessorTable
from foretell.drafters.suffixes import LONGEST, SuffixIndex

_HISTORY_TOKENS = 20_000  # of earlier outputs, about 40 MB; when it is full it starts afresh


@dataclass
class _State:
    table: SuccessorTable
    index: SuffixIndex = field(default_factory=SuffixIndex)
    visited: set[Node] = field(default_factory=set)


class LookupDrafter(Drafter):
    """With `shared`, sequences learn from one another's outputs."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._states: dict[SequenceState, _State] = {}
        self._matched, self._recycled = self.sources = Source("lookup"), Source("recycled")
        self.forget()

    def forget(self) -> None:
        self._history = SuffixIndex()
        self._table = SuccessorTable()

    def after_prefill(self, sequence: SequenceState, length: int) -> None:
        index = self._state(sequence).index
        index.add(sequence.tokens[:length], index.size)

    def extend(self, proposal: Proposal, floor: float) -> None:
        state = self._state(proposal.sequence)
        state.index.add(proposal.sequence.tokens, state.index.size)
        for node in proposal.nodes:  # which grows as it goes
            promising = node.chance > floor or not node.path
            if promising and node not in state.visited and len(node.path) < MOST_ROWS:
                state.visited.add(node)
                tail = _tail(proposal, node)
                votes = state.index.votes(tail, "own") + self._history.votes(tail, "earlier")
                proposal.vote(node, self._matched, votes)
                proposal.vote(node, self._recycled, state.table.votes(tail))

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        state = self._state(proposal.sequence)
        if state.visited:
            verified = {proposal.rows[n]: n for n in proposal.nodes if n in proposal.rows}
            rankings = logits.rank(list(verified), [GREEDY] * len(verified), SUCCESSORS)
            for node, ranking in zip(verified.values(), rankings, strict=True):
                state.table.record(_tail(proposal, node), ranking)
        state.visited.clear()

    def release(self, sequence: SequenceState) -> None:
        if self._states.pop(sequence, None) and self._shared:
            if self._history.size > _HISTORY_TOKENS:
                self._history = SuffixIndex()
            self._history.add(sequence.tokens, sequence.prompt_length)

    def _state(self, sequence: SequenceState) -> _State:
        if sequence not in self._states:
            self._states[sequence] = _State(self._table if self._shared else SuccessorTable())
        return self._states[sequence]


def _tail(proposal: Proposal, node: Node) -> tuple[int, ...]:
    text = proposal.sequence.tokens[max(0, proposal.length - LONGEST) : proposal.length]
    return (*text, *node.path[-LONGEST:])
