"""One round for a batch of generations: draft, run the target once, verify, keep.

Plain decoding is a round with an empty draft, and a chunk of prefill is a chain.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

from foretell.core.budget import Budget
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Cache, Logits, Model
from foretell.core.results import Progress
from foretell.engine.batching import Scheduled, build_batch, prefill_seconds
from foretell.engine.caches import Caches
from foretell.engine.generation import Generation
from foretell.engine.policy import Policy
from foretell.engine.prices import Meter
from foretell.engine.verify import walk

_QUIET_SECONDS = 1.0  # a prompt that takes longer reports its progress


class Loop:
    def __init__(self, target: Model, prefixes: PrefixCache[Cache], budget: Budget) -> None:
        self._target = target
        self._meter = Meter()
        self.caches = Caches(target, prefixes, budget, self._meter.costs)
        self._policy = Policy(takes_trees=target.takes_trees)

    def run_round(self, generations: Sequence[Generation]) -> None:
        """A fault in one generation's own work becomes its `error`. A fault in shared work is
        raised, and leaves every generation as it was."""
        for generation in generations:
            generation.take_new_drafters()
        try:
            running = self.caches.schedule(generations)
            if batch := build_batch(running, self._meter.costs):
                self._run(batch, len(running))
        except Exception:
            self.caches.roll_back(generations)
            raise
        finally:
            self.caches.budget.end_round()

    def _run(self, batch: Sequence[Scheduled], running: int) -> None:
        start = time.perf_counter()
        decoding = [each for each in batch if each.generation.decoding]
        drafting = {each.proposal: each.generation for each in decoding if each.proposal}

        rows, lengths = sum(len(s.known) for s in batch), [s.cache.length for s in batch]
        drafters = {proposal: generation.drafters for proposal, generation in drafting.items()}
        chosen = self._policy.draft(drafters, self._meter.prices(rows, lengths, running))
        for proposal, generation in drafting.items():
            if not self.caches.claim_tree(generation, len(chosen.intersection(proposal.nodes))):
                chosen.difference_update(proposal.nodes)

        drafted = time.perf_counter()
        taps = {tap for s in batch for drafter in s.generation.drafters for tap in drafter.taps}
        outputs = self._target.forward([each.step(chosen) for each in batch], sorted(taps))
        self._meter.costs.record(rows + len(chosen), lengths, time.perf_counter() - drafted)

        for each, logits in zip(batch, outputs, strict=True):
            try:
                self._verify(each, logits)
                self.caches.save(each.generation)
            except Exception as error:
                each.generation.error = error

        seconds = time.perf_counter() - start
        for each in batch:
            each.generation.counters.add_time(seconds, decoding=each in decoding)
            if each not in decoding:
                self._report(each.generation, each.cache.length)
        if len(decoding) == rows == len(batch):
            self._meter.record_round(lengths, rows + sum(node.chance for node in chosen), seconds)

    def _report(self, generation: Generation, done: int) -> None:
        report, total = generation.request.on_prefill, generation.sequence.prompt_length
        if report and generation.counters.prefill_seconds > _QUIET_SECONDS:
            done = min(done, total)
            with suppress(OSError):  # nobody is watching any more
                report(Progress(done, total, prefill_seconds(self._meter.costs, done, total)))

    def _verify(self, scheduled: Scheduled, logits: Logits) -> None:
        generation, cache, known, proposal = scheduled
        sequence, decoding, kept = generation.sequence, generation.decoding, [*range(len(known))]
        if proposal:
            walk(generation, proposal, logits)
            generation.end_round(proposal, logits)
            kept += [len(known) - 1 + proposal.rows[node] for node in proposal.reached[1:]]
        elif generation.scoring:
            generation.score_prompt(cache.length, len(known), logits)
        for drafter in generation.drafters:
            drafter.receive(sequence, cache, logits, kept)
        if proposal:
            self._policy.observe(generation.drafters, proposal, logits)
            sequence.passes += decoding
        if generation.finish_reason:
            self._meter.record_answer(len(sequence.tokens) - sequence.prompt_length)
        cache.keep(kept)
