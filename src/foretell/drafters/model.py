"""Guesses from a model: a small one, some of the target's layers, or a quantized copy."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from foretell.core.budget import Budget
from foretell.core.context import Context
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Logits, Model, Ranking
from foretell.core.sampling import GREEDY
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.draft_cache import DraftCache, Path, Window
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Node, Proposal, Sampled, Vote
from foretell.drafters.views import Forecast, SameTokens, View

_CANDIDATES = 6  # children considered for each node
_SPREAD = 0.6  # of a draft's logits about the target's; calibration corrects the rest
_ELSEWHERE = 0.03  # the chance of a token that is no candidate, however sure the draft is
_LEAST_WEIGHT = 0.002  # of a candidate, beside the best one's


@dataclass(eq=False)
class LoadedDraft:
    """A draft model, and what all the drafters that use it share."""

    model: Model
    size: float  # its weight bytes over the target's: its cost, until that has been measured
    cache_bytes: int | None
    budget: Budget = field(default_factory=Budget)
    view: Callable[[Context], View] = SameTokens
    taps: tuple[int, ...] = ()  # of the target, if it is a trained head

    def __post_init__(self) -> None:
        model = self.model  # a cycle through `self` would keep the weights after closing
        self.prefixes = PrefixCache(lambda: Window(model.new_cache()), self.cache_bytes)
        self.budget.add(model, self.prefixes)

    @property
    def shares_tokens(self) -> bool:
        return self.view is SameTokens


@dataclass
class _Sequence:
    view: View
    cache: DraftCache
    rows: dict[Path, tuple[Logits, int]] = field(default_factory=dict)
    expanded: set[Node] = field(default_factory=set)
    links: dict[Node, Node] = field(default_factory=dict)  # in a chain, each node's one child
    unsure: set[Node] = field(default_factory=set)  # a chain ends with such a node's child


class ModelDrafter(Drafter):
    """It guesses in steps: each runs some nodes of the tree, and votes on their children."""

    def __init__(
        self, draft: LoadedDraft, gamma: int | None = None, confidence: float | None = None
    ) -> None:
        self.draft = draft
        self.fixed = gamma is not None
        self.taps = draft.taps
        self.sources = (Source("model"),)
        self._gamma = gamma
        self._confidence = confidence
        self._sequences: dict[Context, _Sequence] = {}

    def cache(self, context: Context) -> DraftCache:
        return self._sequence(context).cache

    def bytes_held(self, context: Context) -> int:
        return self.cache(context).nbytes if context in self._sequences else 0

    def has_begun(self, context: Context) -> bool:
        return context in self._sequences

    def has_guessed(self, context: Context) -> bool:
        """In this round."""
        return context in self._sequences and bool(self._sequences[context].expanded)

    def frontier(self, proposal: Proposal, floor: float) -> list[Node]:
        """The nodes that a step could expand: a chain's end, or those likelier than `floor`."""
        sequence = self._sequence(proposal.context)
        if self._makes_chain(proposal.context):
            chain = self._chain(proposal)
            nodes = chain[-1:] if sequence.unsure.isdisjoint(chain) else []
        else:
            nodes = [node for node in proposal.nodes if node.chance > floor or not node.path]
        room = self.draft.model.context - sequence.cache.span
        return [
            node
            for node in nodes
            if node not in sequence.expanded
            and proposal.can_extend(node)
            and len(node.path) < (self._gamma or MOST_ROWS)
            and 0 < len(sequence.view.path(node)) <= room
        ]

    def step(self, work: Mapping[Proposal, Sequence[Node]]) -> int:
        """Expands these nodes of the frontier in one pass. Returns that pass's rows."""
        sequences = [self._sequence(proposal.context) for proposal in work]
        planned = [
            (sequence, *sequence.cache.step(map(sequence.view.path, nodes)))
            for sequence, nodes in zip(sequences, work.values(), strict=True)
        ]
        planned = [each for each in planned if each[1].tree]  # a path may have been run already
        steps = [step for _, step, _ in planned]
        outputs = self.draft.model.forward(steps) if steps else []
        for (sequence, _, paths), logits in zip(planned, outputs, strict=True):
            sequence.rows |= {path: (logits, row) for row, path in enumerate(paths)}
        for sequence, (proposal, nodes) in zip(sequences, work.items(), strict=True):
            sequence.expanded.update(nodes)
            self._vote(proposal, sequence.view.forecast(nodes, sequence.rows))
            if self.fixed or self._samples(proposal.context):
                proposal.required[self.sources[0]] = self._chain(proposal)[1:][: self._gamma]
        return sum(len(step.tree) for step in steps)

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        if sequence := self._sequences.get(proposal.context):
            sequence.cache.settle(sequence.view.settle())
            self._sequences[proposal.context] = _Sequence(sequence.view, sequence.cache)

    def release(self, context: Context) -> None:
        if sequence := self._sequences.pop(context, None):
            sequence.cache.release()

    def _sequence(self, context: Context) -> _Sequence:
        if context not in self._sequences:
            view = self.draft.view(context)
            self._sequences[context] = _Sequence(view, self._new_cache(context, view.settle()))
        return self._sequences[context]

    def _new_cache(self, context: Context, settled: Sequence[int]) -> DraftCache:
        draft = self.draft
        return DraftCache(draft.model, draft.prefixes, draft.budget, settled, context.scope)

    def _samples(self, context: Context) -> bool:
        """For the ratio test. A guess that was translated is a point mass, and needs none."""
        return context.ratio_test and self.draft.shares_tokens

    def _makes_chain(self, context: Context) -> bool:
        asked = self.fixed or self._confidence is not None
        return asked or self._samples(context) or not self.draft.model.takes_trees

    def _chain(self, proposal: Proposal) -> list[Node]:
        links, chain = self._sequences[proposal.context].links, [proposal.root]
        while chain[-1] in links:
            chain.append(links[chain[-1]])
        return chain

    def _vote(self, proposal: Proposal, forecast: Forecast) -> None:
        context, (paths, logits, rows) = proposal.context, forecast
        stream = context.draft_stream if self._samples(context) else 0
        draws = [context.sampler.draw(path, stream) for path in paths]
        rankings = logits.rank(rows, draws, _CANDIDATES)
        for path, row, draw, ranking in zip(paths, rows, draws, rankings, strict=True):
            if not (node := proposal.find(path)):
                continue
            if not self._makes_chain(context):
                proposal.vote(node, self.sources[0], _votes(ranking))
            else:
                linked = self._link(proposal, node, ranking, self._is_sure(logits, row))
                if linked and self._samples(context):
                    node.sampled = Sampled(ranking.tokens[0], logits.distribution(row, draw))
            if context.traced:
                size = self.draft.model.vocab_size if self.draft.shares_tokens else math.inf
                known = [token for token in node.children if token < size]
                for token, logprob in zip(known, logits.logprobs(row, known), strict=True):
                    node.children[token].probability = math.exp(logprob)

    def _link(self, proposal: Proposal, node: Node, ranking: Ranking, sure: bool) -> bool:
        """Makes the best token the chain's next, unless the gate is shut. The first always is."""
        sequence = self._sequences[proposal.context]
        if not sure:
            sequence.unsure.add(node)
        sequence.links.pop(node, None)
        if not ranking.tokens or (node.path and not sure):
            return False
        proposal.vote(node, self.sources[0], _votes(ranking)[:1], keep=True)
        if child := node.children.get(ranking.tokens[0]):
            sequence.links[node] = child
        return True

    def _is_sure(self, logits: Logits, row: int) -> bool:
        if self._confidence is None:
            return True
        best = logits.rank([row], [GREEDY], 1)[0].tokens
        return any(math.exp(logprob) >= self._confidence for logprob in logits.logprobs(row, best))


def _votes(ranking: Ranking) -> list[Vote]:
    """The scores hold the target's own noise, so only the models' difference is left to chance."""
    weights = [math.exp((score - ranking.scores[0]) / _SPREAD) for score in ranking.scores]
    # The tokens past the last candidate are taken to weigh twice what it does.
    elsewhere = _ELSEWHERE * sum(weights) + 2 * sum(weights[_CANDIDATES - 1 :])
    return [
        Vote(token, weight / elsewhere, (rank > 0, round(math.log2(weight / elsewhere))))
        for rank, (token, weight) in enumerate(zip(ranking.tokens, weights, strict=True))
        if weight > _LEAST_WEIGHT
    ]
