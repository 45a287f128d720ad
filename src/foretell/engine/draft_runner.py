"""Runs draft models for the policy: it times their passes, and keeps their reading affordable."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.generation import Generation
from foretell.engine.prices import Prices, prefill_row_seconds


@dataclass
class _Timings:
    costs: CostModel
    last_round: int  # in which it ran


class DraftRunner:
    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._drafts = WeakKeyDictionary[LoadedDraft, _Timings]()

    def costs(self, drafter: ModelDrafter) -> CostModel:
        timings = self._drafts.get(drafter.draft)
        if timings is None:
            timings = _Timings(self._prices.costs.scaled(drafter.draft.size), self._prices.round)
        elif self._prices.round - timings.last_round > tuning.STALE_ROUNDS:
            timings = _Timings(timings.costs.scaled(1 / 2), self._prices.round)
        self._drafts[drafter.draft] = timings
        return timings.costs

    def fit_window(self, generation: Generation, drafter: ModelDrafter) -> bool:
        """Settles how much of the text a draft reads. False if it lacks the time or memory."""
        affordable = self._affordable_tokens(generation, drafter)
        if affordable < 0:
            return False
        cache, most = drafter.cache(generation.context), drafter.draft.model.context
        span = min(cache.length, most // 2, int(tuning.PREFILL_SHARE * affordable))
        # What has been read is given up only for a lag that is far longer.
        too_long = cache.lag > max(affordable, 2 * (cache.span - cache.lag)) or cache.span >= most
        if too_long and not cache.drafting:
            if span < min(tuning.LEAST_WINDOW, cache.length, most // 2):
                return False
            cache.restart(span)
        return cache.claim(tuning.MOST_ROWS)

    def keep_pace(self, generation: Generation, drafter: ModelDrafter, left: int) -> None:
        """Reads as far into the prompt as the target, which has `left` tokens to go."""
        if self.fit_window(generation, drafter):
            cache = drafter.cache(generation.context)
            due = cache.lag - cache.span * left // generation.context.prompt_length
            if left:  # a small model's rows are cheapest in large chunks
                due -= due % tuning.CHUNK_ROWS[-1]
            self._prefill(generation, drafter, cache.lag - due)

    def step(
        self,
        drafter: ModelDrafter,
        work: Mapping[Proposal, Sequence[Node]],
        payers: Sequence[Generation],
    ) -> None:
        for generation in payers:  # a short lag rides along in the step itself
            self._prefill(generation, drafter, tuning.CHUNK_ROWS[0])
        start = time.perf_counter()
        self._record(drafter, payers, drafter.step(work), start)

    def _affordable_tokens(self, generation: Generation, drafter: ModelDrafter) -> int:
        """How many a draft may read before its next step. It is negative if no step would pay."""
        if drafter.fixed:
            return sys.maxsize
        context, costs = generation.context, self.costs(drafter)
        step = costs.seconds(1, [0])
        saving = tuning.HIT_RATE * self._prices.pass_seconds - step  # on each token
        at_stake = saving * (context.limit - len(context.tokens) - 1)
        seconds = min(self._prices.balance(generation, drafter) - step, at_stake)
        return int(seconds / prefill_row_seconds(costs)) if seconds > 0 else -1

    def _prefill(self, generation: Generation, drafter: ModelDrafter, lag: int) -> None:
        """Reads until no more than `lag` tokens are left."""
        cache = drafter.cache(generation.context)
        while (rows := min(tuning.CHUNK_ROWS[-1], cache.lag - lag)) > 0:
            start = time.perf_counter()
            cache.prefill(rows)
            self._record(drafter, [generation], rows, start)

    def _record(
        self, drafter: ModelDrafter, payers: Sequence[Generation], rows: int, start: float
    ) -> None:
        """They pay what the pass is now thought to cost, so a stall is nobody's fault."""
        if rows:
            costs = self.costs(drafter)
            contexts = [drafter.cache(each.context).span for each in payers]
            costs.record(rows, contexts, time.perf_counter() - start)
            self._drafts[drafter.draft].last_round = self._prices.round
            for payer in payers:
                payer.accounts[drafter].seconds -= costs.seconds(rows, contexts) / len(payers)
