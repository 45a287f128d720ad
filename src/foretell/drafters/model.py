"""Guesses from a model: a small one, some of the target's layers, or a quantized copy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foretell.core import tuning
from foretell.core.budget import Budget
from foretell.core.disk_prefixes import DiskPrefixes
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Logits, Model, Ranking
from foretell.core.sampling import GREEDY
from foretell.core.sequence import SequenceState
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
    view: Callable[[SequenceState], View] = SameTokens
    taps: tuple[int, ...] = ()  # of the target, if it is a trained head
    disk: DiskPrefixes | None = None
    mask_token: int | None = None  # if it drafts in blocks
    slots: int = 1  # the most guesses of a pass

    def __post_init__(self) -> None:
        model = self.model  # a cycle through `self` would keep the weights after closing
        self.prefixes = PrefixCache(lambda: Window(model.new_cache()), self.cache_bytes)
        self.budget.add(model, self.prefixes)

    @property
    def shares_tokens(self) -> bool:
        return self.view is SameTokens


@dataclass
class _DraftState:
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
        self._states: dict[SequenceState, _DraftState] = {}

    def cache(self, sequence: SequenceState) -> DraftCache:
        return self._state(sequence).cache

    def bytes_held(self, sequence: SequenceState) -> int:
        return self.cache(sequence).nbytes if sequence in self._states else 0

    def fit_window(self, sequence: SequenceState, affordable: float | None) -> DraftCache | None:
        """Its cache, with at most so many tokens left to prefill. None if that would leave it too
        little of the text, or if there is no memory."""
        most = self.draft.model.context
        if not self.fixed and not self.taps:
            most = min(most, tuning.MOST_WINDOW)
        count = int(most if affordable is None else min(most, max(affordable, tuning.RIDING_ROWS)))
        least = min(tuning.LEAST_WINDOW, most // 2)
        # A cache is made late, so that it can begin with what another request has prefilled.
        if sequence not in self._states and count < min(least, len(sequence.tokens)):
            return None
        cache = self.cache(sequence)
        if cache.lag > count or cache.span >= most:
            if count < least:
                return None
            cache.skip(min(count, most // 2), most // 4)
        return cache if cache.claim(tuning.MOST_ROWS) else None

    def frontier(self, proposal: Proposal, floor: float) -> list[Node]:
        """The nodes that a step could expand: a chain's end, or those likelier than `floor`."""
        state = self._state(proposal.sequence)
        if self._makes_chain(proposal.sequence):
            chain = self._chain(proposal)
            nodes = chain[-1:] if state.unsure.isdisjoint(chain) else []
        else:
            nodes = [node for node in proposal.nodes if node.chance > floor or not node.path]
        has_memory = state.cache.claim(tuning.MOST_ROWS)
        room = self.draft.model.context - state.cache.span if has_memory else 0
        return [
            node
            for node in nodes
            if node not in state.expanded
            and proposal.can_extend(node)
            and len(node.path) < (self._gamma or tuning.MOST_ROWS)
            and 0 < len(state.view.path(node)) <= room
        ]

    def step(self, openings: Sequence[tuple[Proposal, Node]]) -> int:
        """Expands these nodes of the frontier in one pass. Returns that pass's rows."""
        work: dict[Proposal, list[Node]] = {}
        for proposal, node in openings:
            work.setdefault(proposal, []).append(node)
        states = [self._state(proposal.sequence) for proposal in work]
        # A chain is drafted as the classic recipes say, from the whole vocabulary.
        short = not any(self._makes_chain(proposal.sequence) for proposal in work)
        planned = [
            (state, *state.cache.step(map(state.view.path, nodes), short=short))
            for state, nodes in zip(states, work.values(), strict=True)
        ]
        planned = [each for each in planned if each[1].tree]  # a path may have been run already
        steps = [step for _, step, _ in planned]
        outputs = self.draft.model.forward(steps) if steps else []
        for (state, _, paths), logits in zip(planned, outputs, strict=True):
            state.rows |= {path: (logits, row) for row, path in enumerate(paths)}
        for state, (proposal, nodes) in zip(states, work.items(), strict=True):
            self._expand(proposal, nodes, state.view.forecast(nodes, state.rows))
        return sum(len(step.tree) for step in steps)

    def observe(self, proposal: Proposal, logits: Logits) -> None:
        if state := self._states.get(proposal.sequence):
            state.cache.settle(state.view.settle())
            self._states[proposal.sequence] = _DraftState(state.view, state.cache)

    def release(self, sequence: SequenceState) -> None:
        if state := self._states.pop(sequence, None):
            state.cache.release()

    def _state(self, sequence: SequenceState) -> _DraftState:
        if sequence not in self._states:
            view = self.draft.view(sequence)
            self._states[sequence] = _DraftState(view, self._new_cache(sequence, view.settle()))
        return self._states[sequence]

    def _new_cache(self, sequence: SequenceState, settled: Sequence[int]) -> DraftCache:
        draft = self.draft
        cache = DraftCache(draft.model, draft.prefixes, draft.budget, settled, sequence.scope)
        if draft.disk:  # in another tokenizer's text, it is not known where the instructions end
            cache.use_disk(draft.disk, sequence.instructions if draft.shares_tokens else 0)
        return cache

    def _samples(self, sequence: SequenceState) -> bool:
        """Whether it samples its guesses for the ratio test. Translated ones are point masses."""
        return sequence.ratio_test and self.draft.shares_tokens

    def _makes_chain(self, sequence: SequenceState) -> bool:
        asked = self.fixed or self._confidence is not None
        return asked or self._samples(sequence) or not self.draft.model.takes_trees

    def _chain(self, proposal: Proposal) -> list[Node]:
        links, chain = self._states[proposal.sequence].links, [proposal.root]
        while chain[-1] in links:
            chain.append(links[chain[-1]])
        return chain

    def _expand(self, proposal: Proposal, nodes: Sequence[Node], forecast: Forecast) -> None:
        self._state(proposal.sequence).expanded.update(nodes)
        self._vote(proposal, forecast)
        if self.fixed or self._samples(proposal.sequence):
            proposal.required[self.sources[0]] = self._chain(proposal)[1:][: self._gamma]

    def _vote(self, proposal: Proposal, forecast: Forecast) -> None:
        sequence, (paths, logits, rows) = proposal.sequence, forecast
        stream = sequence.draft_stream if self._samples(sequence) else 0
        draws = [sequence.sampler.draw(path, stream) for path in paths]
        rankings = logits.rank(rows, draws, _CANDIDATES)
        for path, row, draw, ranking in zip(paths, rows, draws, rankings, strict=True):
            if not (node := proposal.find(path)):
                continue
            if not self._makes_chain(sequence):
                proposal.vote(node, self.sources[0], self._votes(proposal, node, ranking))
            else:
                linked = self._link(proposal, node, ranking, self._is_sure(logits, row))
                if linked and self._samples(sequence):
                    node.sampled = Sampled(ranking.tokens[0], logits.distribution(row, draw))
            if sequence.traced:
                size = self.draft.model.vocab_size if self.draft.shares_tokens else math.inf
                known = [token for token in node.children if token < size]
                for token, logprob in zip(known, logits.logprobs(row, known), strict=True):
                    node.children[token].probability = math.exp(logprob)

    def _link(self, proposal: Proposal, node: Node, ranking: Ranking, sure: bool) -> bool:
        """Adds the best token to the chain, unless confidence is low and it is not the first."""
        state = self._states[proposal.sequence]
        if not sure:
            state.unsure.add(node)
        state.links.pop(node, None)
        if not ranking.tokens or (node.path and not sure):
            return False
        proposal.vote(node, self.sources[0], self._votes(proposal, node, ranking)[:1], keep=True)
        if child := node.children.get(ranking.tokens[0]):
            state.links[node] = child
        return True

    def _is_sure(self, logits: Logits, row: int) -> bool:
        if self._confidence is None:
            return True
        best = logits.rank([row], [GREEDY], 1)[0].tokens
        return any(math.exp(logprob) >= self._confidence for logprob in logits.logprobs(row, best))

    def _votes(self, proposal: Proposal, node: Node, ranking: Ranking) -> list[Vote]:
        """Scores into odds. They include the target's noise, so only the models' gap is unknown."""
        weights = [math.exp((score - ranking.scores[0]) / _SPREAD) for score in ranking.scores]
        # The tokens past the last candidate are taken to weigh twice what it does.
        elsewhere = _ELSEWHERE * sum(weights) + 2 * sum(weights[_CANDIDATES - 1 :])
        return [
            Vote(token, weight / elsewhere, (rank > 0, round(math.log2(weight / elsewhere))))
            for rank, (token, weight) in enumerate(zip(ranking.tokens, weights, strict=True))
            if weight > _LEAST_WEIGHT
        ]
