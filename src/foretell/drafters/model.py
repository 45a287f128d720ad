"""Drafts from a model: a small one, some of the target's layers, or a quantized copy."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from foretell.core.context import Context
from foretell.core.costs import CostModel
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Logits, Model, Ranking, Step
from foretell.core.sampling import GREEDY
from foretell.drafters.drafter import Drafter, Prices
from foretell.drafters.follower import Follower
from foretell.drafters.proposal import MOST_ROWS, Node, Proposal, Sampled, Vote
from foretell.drafters.throttle import Throttle

SOURCE = "model"
_CANDIDATES = 6  # children considered for each node
_SPREAD = 0.6  # of a draft's logits about the target's; calibration corrects the rest
_CHUNK = 128  # tokens read in one pass
_LEAST_WINDOW = 16  # tokens; with fewer a draft is not worth judging
_RETRY_ROUNDS = 16


class _Opening(NamedTuple):
    """A node that a step could run, and the tokens that this should gain."""

    proposal: Proposal
    node: Node
    worth: float


class ModelDrafter(Drafter):
    """Each step runs the most promising nodes and votes on their children.

    `size` is the draft's weight bytes over the target's: its cost, until that has been measured.
    """

    def __init__(
        self,
        model: Model,
        prefixes: PrefixCache,
        size: float,
        gamma: int | None = None,
        confidence: float | None = None,
    ) -> None:
        self._model = model
        self._prefixes = prefixes
        self._size = size
        self._gamma = gamma
        self._confidence = confidence
        self._followers: dict[Context, Follower] = {}
        self._tips: dict[Context, Node | None] = {}  # of this round's chains; None once one ends
        self._costs = CostModel()
        self._throttle = Throttle(SOURCE)
        self._hit_rate = 0.7  # where no other drafter had the token
        self._idle_rounds = 0

    def read(self, context: Context, length: int, prices: Prices) -> None:
        if (self._gamma or self._is_promising(prices)) and self._make_ready(context, prices):
            self._catch_up(self._followers[context], len(context.tokens) - length)

    def extend(self, proposals: Sequence[Proposal], prices: Prices) -> bool:
        openings = [opening for p in proposals for opening in self._openings(p, prices)]
        if not self._gamma:
            openings = self._worthwhile(openings, prices)
        chosen: dict[Proposal, list[Node]] = {}
        for proposal, node, _ in openings:
            chosen.setdefault(proposal, []).append(node)
        for proposal, nodes in list(chosen.items()):
            ready = self._make_ready(proposal.context, prices)
            nodes[:] = filter(self._followers[proposal.context].fits, nodes) if ready else []
            if not nodes:
                del chosen[proposal]
        if not chosen:
            return False
        for proposal in chosen:
            self._catch_up(self._followers[proposal.context], _LEAST_WINDOW)
        start = time.perf_counter()
        steps = [self._followers[p.context].drafting_step(nodes) for p, nodes in chosen.items()]
        with self._throttle.charged():
            outputs = self._model.forward(steps)
            for (proposal, nodes), logits in zip(chosen.items(), outputs, strict=True):
                self._expand(proposal, nodes, logits)
        self._record(steps, start)
        self._idle_rounds = 0
        return True

    def observe(self, proposal: Proposal, logits: Logits, prices: Prices) -> None:
        self._tips.pop(proposal.context, None)
        self._idle_rounds += 1
        if follower := self._followers.get(proposal.context):
            for node, token in proposal.outcomes():
                child = node.children.get(token)
                if node.path in follower.ran and not (child and child.votes[0][0] != SOURCE):
                    hit = child is not None and child.conditional > 0.05
                    self._hit_rate += (hit - self._hit_rate) * 0.06
            follower.keep(proposal)
        self._throttle.settle(proposal, prices)
        if self._idle_rounds == _RETRY_ROUNDS and self._doubts_costs(prices):
            self._costs = CostModel()

    def release(self, context: Context) -> None:
        self._tips.pop(context, None)
        if follower := self._followers.pop(context, None):
            follower.release()

    def _is_promising(self, prices: Prices) -> bool:
        return self._hit_rate > prices.rate * self._seconds(1, prices)

    def _doubts_costs(self, prices: Prices) -> bool:
        """Costs that keep it idle are never measured again, and may have come from a stall."""
        least_read = _LEAST_WINDOW * self._row_seconds(prices)
        if self._is_promising(prices) and least_read < self._throttle.available(prices) / 2:
            return False
        return any(self._seconds(n, prices) > 2 * self._by_size(n, prices) for n in (1, _CHUNK))

    def _makes_chain(self, context: Context) -> bool:
        fixed = self._gamma or self._confidence is not None
        return bool(fixed or context.ratio_test or not self._model.takes_trees)

    def _openings(self, proposal: Proposal, prices: Prices) -> list[_Opening]:
        follower = self._followers.get(proposal.context)
        if self._makes_chain(proposal.context):
            tip = self._tips.get(proposal.context, proposal.root)
            nodes = [tip] if tip else []
        else:
            nodes = [node for node in proposal.nodes if node.chance > prices.floor or not node.path]
        openings = []
        for node in nodes:
            if follower and node.path in follower.ran:
                continue
            if proposal.can_extend(node) and len(node.path) < (self._gamma or MOST_ROWS):
                unguessed = node.chance - sum(child.chance for child in node.children.values())
                worth = max(0.0, self._hit_rate * unguessed - prices.floor / 2)
                openings.append(_Opening(proposal, node, worth))
        return openings

    def _worthwhile(self, openings: list[_Opening], prices: Prices) -> list[_Opening]:
        """The openings that make the best step, if a step pays or it is time to try one anyway."""
        if not openings or self._throttle.available(prices) < self._seconds(1, prices):
            return []
        openings.sort(key=lambda opening: -opening.node.chance)  # so parents come first
        best, rest = openings[0], openings[1:MOST_ROWS]
        if not self._costs.most_rows:
            pays = best.worth > prices.rate * self._seconds(1, prices)
            return [best] if pays or self._idle_rounds >= _RETRY_ROUNDS else []
        contexts = list({p: p.length for p, _, _ in openings}.values())
        count, profit = self._costs.best_count(1, contexts, [o.worth for o in rest], prices.rate)
        if best.worth + profit > 0:
            return openings[: 1 + count]
        return [best] if self._idle_rounds >= _RETRY_ROUNDS and self._hit_rate < 0.7 else []

    def _make_ready(self, context: Context, prices: Prices) -> bool:
        """Settle how much of the context to read. False if not even a little can be afforded."""
        if context not in self._followers:
            self._followers[context] = Follower(self._model, self._prefixes, context)
        follower = self._followers[context]
        if follower.ran:
            return True
        affordable = len(context.tokens) * 2
        if not self._gamma:
            at_stake = (context.limit - len(context.tokens)) * prices.pass_seconds / 2
            seconds = min(self._throttle.available(prices) / 2, at_stake)
            affordable = int(seconds / self._row_seconds(prices))
            if affordable < min(_LEAST_WINDOW, follower.lag):
                return False
        follower.choose_window(affordable)
        return True

    def _catch_up(self, follower: Follower, lag: int) -> None:
        """Read until no more than `lag` tokens are left."""
        while follower.lag > lag:
            start = time.perf_counter()
            step = follower.reading_step(min(_CHUNK, follower.lag - lag))
            with self._throttle.charged():
                self._model.forward([step])
                step.cache.keep(range(len(step.tree)))
            self._record([step], start)

    def _seconds(self, rows: int, prices: Prices) -> float:
        if self._costs.most_rows:
            return self._costs.seconds(rows, [0])
        return self._by_size(rows, prices)

    def _by_size(self, rows: int, prices: Prices) -> float:
        return self._size * (prices.pass_seconds + (rows - 1) * prices.row_seconds)

    def _row_seconds(self, prices: Prices) -> float:
        return (self._seconds(_CHUNK, prices) - self._seconds(1, prices)) / _CHUNK

    def _record(self, steps: Sequence[Step], start: float) -> None:
        rows, contexts = sum(len(step.tree) for step in steps), [s.cache.length for s in steps]
        self._costs.record(rows, contexts, time.perf_counter() - start)

    def _expand(self, proposal: Proposal, nodes: Sequence[Node], logits: Logits) -> None:
        context = proposal.context
        stream = context.draft_stream if context.ratio_test else 0
        draws = [context.sampler.draw(node.path, stream) for node in nodes]
        rankings = logits.rank(range(len(nodes)), draws, _CANDIDATES)
        for row, (node, ranking) in enumerate(zip(nodes, rankings, strict=True)):
            if self._makes_chain(context):
                self._tips[context] = None
                sure = self._is_sure(logits, row)
                if not ranking.tokens or (node.path and not sure):
                    continue
                if context.ratio_test:
                    node.sampled = Sampled(ranking.tokens[0], logits.distribution(row, draws[row]))
                proposal.vote(node, SOURCE, _votes(ranking)[:1], keep=True)
                if child := node.children.get(ranking.tokens[0]):
                    child.required |= bool(self._gamma or context.ratio_test)
                    self._tips[context] = child if sure else None
            else:
                proposal.vote(node, SOURCE, _votes(ranking))
            if context.traced:
                known = [token for token in node.children if token < self._model.vocab_size]
                for token, logprob in zip(known, logits.logprobs(row, known), strict=True):
                    node.children[token].probability = math.exp(logprob)

    def _is_sure(self, logits: Logits, row: int) -> bool:
        if self._confidence is None:
            return True
        best = logits.rank([row], [GREEDY], 1)[0].tokens
        return any(math.exp(logprob) >= self._confidence for logprob in logits.logprobs(row, best))


def _votes(ranking: Ranking) -> list[Vote]:
    """The scores hold the target's own noise, so only the models' difference is left to chance."""
    weights = [math.exp((score - ranking.scores[0]) / _SPREAD) for score in ranking.scores]
    elsewhere = 0.03 * sum(weights) + 2 * sum(weights[_CANDIDATES - 1 :])
    return [
        Vote(token, weight / elsewhere, (rank > 0, round(math.log2(weight / elsewhere))))
        for rank, (token, weight) in enumerate(zip(ranking.tokens, weights, strict=True))
        if weight > 0.002
    ]
