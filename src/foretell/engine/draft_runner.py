"""Runs draft models for the policy: it times their passes, and bounds their prefill."""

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
        self._prefill_round, self._prefill_seconds = 0, 0.0  # that are left in that round

    def costs(self, drafter: ModelDrafter) -> CostModel:
        timings = self._drafts.get(drafter.draft)
        if timings is None:
            timings = _Timings(self._prices.costs.scaled(drafter.draft.size), self._prices.round)
        elif self._prices.round - timings.last_round > tuning.STALE_ROUNDS:
            timings = _Timings(timings.costs.scaled(1 / 2), self._prices.round)
        self._drafts[drafter.draft] = timings
        return timings.costs

    def is_ready(self, generation: Generation, drafter: ModelDrafter, worth: float) -> bool:
        """Whether a draft can take a step now. It first prefills what its cache lacks.

        A prompt's prefill begins after the first token, and gets one chunk's time in each round.
        `worth` is the tokens that its first step should gain.
        """
        sequence, few = generation.sequence, tuning.CHUNK_ROWS[0]  # so few ride along in the step
        if self._prefill_round != self._prices.round:
            self._prefill_round, self._prefill_seconds = (
                self._prices.round,
                self._prices.chunk_seconds,
            )
        may_prefill = drafter.fixed or self._prefill_seconds > 0
        # Its cache is made late, so that it can begin with what another request has prefilled.
        if not (may_prefill or drafter.has_begun(sequence)) or not self._fit_window(
            generation, drafter
        ):
            return False
        cache, costs = drafter.cache(sequence), self.costs(drafter)
        if not drafter.fixed and worth < self._prices.rate * costs.seconds(1, [0]):
            return cache.lag <= few
        while cache.lag > few and (drafter.fixed or self._prefill_seconds > 0):
            rows, start = min(tuning.CHUNK_ROWS[-1], cache.lag - few // 2), time.perf_counter()
            cache.prefill(rows)
            self._prefill_seconds -= time.perf_counter() - start
            self._record(drafter, [generation], rows, start)
        return cache.lag <= few

    def step(
        self,
        drafter: ModelDrafter,
        work: Mapping[Proposal, Sequence[Node]],
        payers: Sequence[Generation],
    ) -> None:
        start = time.perf_counter()
        self._record(drafter, payers, drafter.step(work), start)

    def _fit_window(self, generation: Generation, drafter: ModelDrafter) -> bool:
        """Chooses how much of the text a draft sees. False if it lacks the time or memory."""
        affordable = self._affordable_tokens(generation, drafter)
        if affordable < 0:
            return False
        cache, most = drafter.cache(generation.sequence), drafter.draft.model.context
        if not drafter.fixed and not drafter.taps:
            most = min(most, tuning.MOST_WINDOW)
        span = min(cache.length, most // 2, int(tuning.PREFILL_SHARE * affordable))
        # A filled cache is dropped only if catching up would take far longer than refilling.
        too_long = cache.lag > max(affordable, 2 * (cache.span - cache.lag)) or cache.span >= most
        if too_long and not cache.drafting:
            if span < min(tuning.LEAST_WINDOW, cache.length, most // 2):
                return False
            cache.restart(span)
        return cache.claim(tuning.MOST_ROWS)

    def _affordable_tokens(self, generation: Generation, drafter: ModelDrafter) -> int:
        """Tokens that a draft may prefill before its next step, or -1 if no step would pay."""
        if drafter.fixed:
            return sys.maxsize
        sequence, costs = generation.sequence, self.costs(drafter)
        step = costs.seconds(1, [0])
        saving = tuning.HIT_RATE * self._prices.pass_seconds - step  # on each token
        at_stake = saving * (sequence.limit - len(sequence.tokens) - 1)
        seconds = min(self._prices.balance(generation, drafter) - step, at_stake / tuning.PAYBACK)
        return int(seconds / prefill_row_seconds(costs)) if seconds > 0 else -1

    def _record(
        self, drafter: ModelDrafter, payers: Sequence[Generation], rows: int, start: float
    ) -> None:
        """Accounts are charged the estimated time, not the measured, so a stall costs none."""
        if rows:
            costs = self.costs(drafter)
            cache_lengths = [drafter.cache(each.sequence).span for each in payers]
            costs.record(rows, cache_lengths, time.perf_counter() - start)
            self._drafts[drafter.draft].last_round = self._prices.round
            for payer in payers:
                payer.accounts[drafter].seconds -= costs.seconds(rows, cache_lengths) / len(payers)
