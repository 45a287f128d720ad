"""Drafts with no model: suffix matches in the text so far, and recycled successors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from foretell.core.protocols import Cache, Logits
from foretell.core.sampling import GREEDY
from foretell.core.sequence import SequenceState
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Node, Proposal
from foretell.drafters.recycling import SUCCESSORS, SuccessorTable
from foretell.drafters.suffixes import LONGEST, SuffixIndex

_HISTORY_TOKENS = 20_000  # of a scope's earlier outputs; when it is full it starts afresh
_MOST_BYTES = 140_000_000  # for all scopes together: twice what one can fill
_MOST_SCOPES = 256


@dataclass
class _Memory:
    """What the sequences of one scope learn from one another."""

    history: SuffixIndex = field(default_factory=SuffixIndex)
    table: SuccessorTable = field(default_factory=SuccessorTable)

    @property
    def nbytes(self) -> int:
        return self.history.nbytes + self.table.nbytes


@dataclass
class _State:
    memory: _Memory
    index: SuffixIndex = field(default_factory=SuffixIndex)
    visited: set[Node] = field(default_factory=set)


class LookupDrafter(Drafter):
    """With `shared`, sequences of one scope learn from one another's outputs."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._states: dict[SequenceState, _State] = {}
        self._memories: dict[Hashable, _Memory] = {}  # by scope, the most recently used last
        self._matched, self._recycled = self.sources = Source("lookup"), Source("recycled")

    def forget(self) -> None:
        self._memories.clear()

    def receive(
        self, sequence: SequenceState, target: Cache, logits: Logits, nodes: Sequence[int]
    ) -> None:
        """A prompt is indexed chunk by chunk, so that a long one never holds up a round."""
        if target.length < sequence.prompt_length:
            index = self._state(sequence).index
            index.add(sequence.tokens, range(index.size, target.length + len(nodes)))

    def extend(self, proposal: Proposal, floor: float) -> None:
        state = self._state(proposal.sequence)
        state.index.add(proposal.sequence.tokens, range(state.index.size, proposal.length))
        for node in proposal.nodes:  # which grows as it goes
            promising = node.chance > floor or not node.path
            if promising and node not in state.visited and len(node.path) < MOST_ROWS:
                state.visited.add(node)
                tail = _tail(proposal, node)
                votes = state.index.votes(tail, "own") + state.memory.history.votes(tail, "earlier")
                proposal.vote(node, self._matched, votes)
                proposal.vote(node, self._recycled, state.memory.table.votes(tail))

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        state = self._state(proposal.sequence)
        if state.visited:
            verified = {proposal.rows[n]: n for n in proposal.nodes if n in proposal.rows}
            rankings = logits.rank(list(verified), [GREEDY] * len(verified), SUCCESSORS)
            for node, ranking in zip(verified.values(), rankings, strict=True):
                state.memory.table.record(_tail(proposal, node), ranking)
        state.visited.clear()

    def release(self, sequence: SequenceState) -> None:
        if self._states.pop(sequence, None) and self._shared:
            memory = self._recall(sequence.scope)
            if memory.history.size > _HISTORY_TOKENS:
                memory.history = SuffixIndex()
            memory.history.add(sequence.tokens, range(sequence.prompt_length, len(sequence.tokens)))
            self._evict()

    def _state(self, sequence: SequenceState) -> _State:
        if sequence not in self._states:
            memory = self._recall(sequence.scope) if self._shared else _Memory()
            self._states[sequence] = _State(memory)
        return self._states[sequence]

    def _recall(self, scope: Hashable) -> _Memory:
        """The scope's memory, which becomes the most recently used."""
        memory = self._memories[scope] = self._memories.pop(scope, _Memory())
        return memory

    def _evict(self) -> None:
        """Forgets the least recently used scopes, but never the latest."""
        total = sum(memory.nbytes for memory in self._memories.values())
        for scope in list(self._memories)[:-1]:
            if total <= _MOST_BYTES and len(self._memories) <= _MOST_SCOPES:
                break
            total -= self._memories.pop(scope).nbytes


def _tail(proposal: Proposal, node: Node) -> tuple[int, ...]:
    text = proposal.sequence.tokens[max(0, proposal.length - LONGEST) : proposal.length]
    return (*text, *node.path[-LONGEST:])
