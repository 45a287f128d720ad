"""Drafts with no model: suffix matches in the text so far, and recycled successors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foretell.core.context import Context
from foretell.core.protocols import Logits
from foretell.core.sampling import GREEDY
from foretell.drafters.drafter import Drafter, Prices
from foretell.drafters.proposal import MOST_ROWS, Node, Proposal
from foretell.drafters.recycling import SUCCESSORS, SuccessorTable
from foretell.drafters.suffixes import LONGEST, SuffixIndex
from foretell.drafters.throttle import Throttle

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
        self._states: dict[Context, _State] = {}
        self._throttle = Throttle("lookup", "recycled")
        self.forget()

    def forget(self) -> None:
        self._history = SuffixIndex()
        self._table = SuccessorTable()

    def read(self, context: Context, length: int, prices: Prices) -> None:
        index = self._state(context).index
        index.add(context.tokens[:length], index.size)

    def extend(self, proposals: Sequence[Proposal], prices: Prices) -> bool:
        if self._throttle.available(prices) > 0:
            with self._throttle.charged():
                for proposal in proposals:
                    self._grow(proposal, min(2 * prices.floor, (1 + prices.floor) / 2))
        return False  # it has gone as far as it can, and no drafter before it needs another turn

    def observe(self, proposal: Proposal, logits: Logits, prices: Prices) -> None:
        state = self._state(proposal.context)
        if state.visited:
            with self._throttle.charged():
                verified = {node.row: node for node in proposal.nodes if node.row is not None}
                rankings = logits.rank(list(verified), [GREEDY] * len(verified), SUCCESSORS)
                for node, ranking in zip(verified.values(), rankings, strict=True):
                    state.table.record(_tail(proposal, node), ranking)
        state.visited.clear()
        self._throttle.settle(proposal, prices)

    def release(self, context: Context) -> None:
        if self._states.pop(context, None) and self._shared:
            if self._history.size > _HISTORY_TOKENS:
                self._history = SuffixIndex()
            self._history.add(context.tokens, context.prompt_length)

    def _state(self, context: Context) -> _State:
        if context not in self._states:
            self._states[context] = _State(self._table if self._shared else SuccessorTable())
        return self._states[context]

    def _grow(self, proposal: Proposal, floor: float) -> None:
        """`floor` lies above the budget's, since a node's children are less likely than it is."""
        state = self._state(proposal.context)
        state.index.add(proposal.context.tokens, state.index.size)
        for node in proposal.nodes:  # which grows as it goes
            if node.chance > floor and node not in state.visited and len(node.path) < MOST_ROWS:
                state.visited.add(node)
                tail = _tail(proposal, node)
                votes = state.index.votes(tail, "own") + self._history.votes(tail, "earlier")
                proposal.vote(node, "lookup", votes)
                proposal.vote(node, "recycled", state.table.votes(tail))


def _tail(proposal: Proposal, node: Node) -> tuple[int, ...]:
    text = proposal.context.tokens[max(0, proposal.length - LONGEST) : proposal.length]
    return (*text, *node.path[-LONGEST:])
