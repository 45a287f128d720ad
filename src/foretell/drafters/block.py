"""A whole draft from one pass: the last token and copies of a mask token make a block of slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foretell.core.protocols import Logits, Ranking
from foretell.core.sequence import SequenceState
from foretell.drafters.draft_cache import Path
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.proposal import Node, Proposal, Vote
from foretell.drafters.views import Forecast


@dataclass
class Block:
    """One that has been run in this round. Row n guesses the children of any node of depth n."""

    logits: Logits
    slots: int
    best: dict[Path, int] = field(default_factory=dict)  # the best guess after each node


class BlockDrafter(ModelDrafter):
    """`run` scores all the slots, and `grow` turns those scores into a tree, a level at a time.

    By itself it drives a causal model that was tuned in PARD's way (An and others, 2025).
    """

    def __init__(
        self, draft: LoadedDraft, gamma: int | None = None, confidence: float | None = None
    ) -> None:
        super().__init__(draft, gamma, confidence)
        assert draft.mask_token is not None
        self.slots = gamma or draft.slots
        self._mask_token = draft.mask_token
        self._blocks: dict[SequenceState, Block] = {}

    def can_run(self, proposal: Proposal) -> bool:
        return proposal.root in self.frontier(proposal, 1.0)

    def run(self, proposals: Sequence[Proposal], slots: int) -> int:
        """A block for each, in one pass. Returns that pass's rows."""
        model, steps = self.draft.model, []
        short = not any(self._makes_chain(each.sequence) for each in proposals)
        for proposal in proposals:
            cache = self.cache(proposal.sequence)
            masks = [self._mask_token] * (min(slots, model.context - cache.span) - 1)
            steps.append(cache.step([(proposal.root.token, *masks)], short=short)[0])
        for proposal, step, logits in zip(proposals, steps, model.forward(steps), strict=True):
            self._blocks[proposal.sequence] = Block(logits, step.scored)
        return sum(len(step.tree) for step in steps)

    def grow(self, proposal: Proposal, floor: float) -> list[Node]:
        """Votes below the nodes that are likelier than `floor`, whoever guessed them, and returns
        those nodes."""
        if not (block := self._blocks.get(proposal.sequence)):
            return []
        nodes = [node for node in self.frontier(proposal, floor) if len(node.path) < block.slots]
        if nodes:
            self._grow(block, proposal, nodes)
        return nodes

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        self._blocks.pop(proposal.sequence, None)
        super().observe(proposal, logits)

    def release(self, sequence: SequenceState) -> None:
        self._blocks.pop(sequence, None)
        super().release(sequence)

    def _grow(self, block: Block, proposal: Proposal, nodes: Sequence[Node]) -> None:
        paths = [node.path for node in nodes]
        self._expand(proposal, nodes, Forecast(paths, block.logits, [*map(len, paths)]))

    def _votes(self, proposal: Proposal, node: Node, ranking: Ranking) -> list[Vote]:
        """A later slot has not seen the tokens before it, and is likeliest to suit the best guess
        among them. So the first slot, what follows a best guess, and the rest are told apart."""
        best = self._blocks[proposal.sequence].best
        if ranking.tokens:
            best[node.path] = ranking.tokens[0]
        follows_best = best.get(node.path[:-1]) == node.token if node.path else None
        votes = super()._votes(proposal, node, ranking)
        return [vote._replace(kind=(follows_best, vote.kind)) for vote in votes]
