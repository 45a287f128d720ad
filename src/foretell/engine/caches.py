"""Which generations have a KV cache, within the memory budget.

Text does not depend on cache hits, so any cache can be dropped and computed again. Under pressure
the cheapest to lose goes first: cached prefixes, then drafts' caches, then those of generations
whose readers have paused them, then the newest generation's, and last the checkpoints of the
generation that needs the room. Which model any of them belongs to makes no difference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from foretell.core.budget import Budget
from foretell.core.costs import CostModel
from foretell.core.disk_prefixes import DiskPrefixes
from foretell.core.prefixes import PrefixCache, common_length
from foretell.core.protocols import Cache, Model
from foretell.drafters.model import ModelDrafter
from foretell.engine import departures
from foretell.engine.batching import prefill_seconds
from foretell.engine.generation import Generation


def _draft_models(generation: Generation) -> list[ModelDrafter]:
    return [drafter for drafter in generation.drafters if isinstance(drafter, ModelDrafter)]


@dataclass
class Residents:
    """The generations that compete for one budget. A scheduler gives all its models the same."""

    owners: dict[Generation, "Caches"] = field(default_factory=dict)  # of those that have a cache
    running: Sequence[Generation] = ()  # every model's batch, oldest first
    full: bool = False  # then nothing is admitted until a generation ends

    def any_held(self, generations: Iterable[Generation]) -> bool:
        return any(each in self.owners for each in generations)


class Caches:
    """Those of one target."""

    def __init__(
        self, target: Model, prefixes: PrefixCache[Cache], budget: Budget, costs: CostModel
    ) -> None:
        budget.add(target, prefixes)
        self.prefixes = prefixes
        self.budget = budget
        self.disk: DiskPrefixes | None = None
        self.residents = Residents()
        self.preemptions = 0  # how often a running generation has been preempted
        self._target = target
        self._costs = costs
        self._held: dict[Generation, Cache] = {}
        self._waiting: dict[Generation, tuple[Generation, int]] = {}  # for whose first tokens
        self._restarted: set[Generation] = set()  # held ones that gave up their checkpoints

    def __len__(self) -> int:
        return len(self._held)

    def schedule(self, batch: Sequence[Generation]) -> dict[Generation, Cache]:
        """The generations that can run now, oldest first, with memory claimed for all their tokens.

        One that does not fit even alone gets an error.
        """
        running = self.residents.running or batch
        for generation in batch:
            if generation in self._held and not self._claim(generation, running):
                self._preempt(generation)
        for generation in batch:
            if self.residents.full and self.residents.any_held(running):
                break
            if generation not in self._held and not generation.error:
                self._admit(generation, running)
        return {each: self._held[each] for each in batch if each in self._held}

    def claim_tree(self, generation: Generation, nodes: int) -> bool:
        length = len(generation.sequence.tokens) + nodes
        return self.budget.claim(self._target, self._held[generation], length)

    def save(self, generation: Generation) -> None:
        """Writes its cache to disk at the chosen places that it has reached."""
        cache, sequence = self._held[generation], generation.sequence
        for length in sorted(at for at in generation.unsaved if at <= cache.length):
            generation.unsaved.remove(length)
            if self.disk and length <= self.disk.allowed(sequence.instructions):
                seconds = prefill_seconds(self._costs, 0, length)
                self.disk.save(cache, sequence.tokens[:length], sequence.scope, seconds)
                for drafter in generation.drafters:
                    drafter.store(sequence, length, seconds)

    def roll_back(self, batch: Sequence[Generation]) -> None:
        """Undo a round that failed before any token was emitted. No kept token is lost."""
        for generation in batch:
            self._release_drafts(generation)
            if cache := self._held.get(generation):
                cache.truncate(cache.length)

    def make_way(self, generation: Generation) -> None:
        """Evicts everything else, after the system has refused this generation memory."""
        for other, owner in list(self.residents.owners.items()):
            if other is not generation:
                owner._preempt(other)
        self.residents.full = True
        while self.budget.prefix_bytes:
            self.budget.drop_prefix()

    def release(self, generation: Generation) -> None:
        """Frees all that an ended generation holds, even if freeing one part raises."""
        self.residents.full = False
        self._waiting.pop(generation, None)
        with ExitStack() as stack:
            stack.callback(self._release_cache, generation)
            for drafter in generation.drafters:
                stack.callback(drafter.release, generation.sequence)
            if self.disk and (cache := self._held.get(generation)):
                generation.unsaved = {cache.length}
                self.save(generation)

    def _admit(self, generation: Generation, batch: Sequence[Generation]) -> None:
        if self._still_waits(generation, batch):
            return
        sequence, tokens = generation.sequence, generation.reusable
        shared = self.prefixes.shared_length(tokens, sequence.scope)
        if awaited := self._upcoming_prefix(generation, tokens, shared, batch):
            other, length = self._waiting[generation] = awaited
            other.checkpoints.add(length)
            return
        self._waiting.pop(generation, None)
        cache = self._held[generation] = self.prefixes.acquire(tokens, sequence.scope)
        self.residents.owners[generation] = self
        cache.pin([*departures.landmarks(generation.request)])
        if not generation.decoding:
            generation.checkpoints.add(shared)
            if self._target.is_recurrent:
                generation.checkpoints |= departures.checkpoints(generation.request)
        if not (self._claim(generation, batch) and self._restore(generation, batch)):
            self.residents.full = True
            self._release_cache(generation)
        elif not generation.decoding:
            generation.counters.cached_tokens = cache.length

    def _restore(self, generation: Generation, batch: Sequence[Generation]) -> bool:
        """Takes what the disk has beyond its cache, and says whether the rest still fits."""
        if not self.disk or generation.decoding or generation in self._restarted:
            return True
        cache, sequence = self._held[generation], generation.sequence
        shared = self.disk.restore(cache, generation.reusable, sequence.scope)
        places = departures.stored(generation.request, is_dense=self._target.is_dense)
        if shared > cache.length:  # so that the next prompt that leaves there loses nothing
            places.add(shared)
        allowed = self.disk.allowed(sequence.instructions)
        generation.unsaved = {at for at in places if at <= allowed}
        return self._claim(generation, batch)

    def _upcoming_prefix(
        self,
        generation: Generation,
        tokens: Sequence[int],
        shared: int,
        batch: Sequence[Generation],
    ) -> tuple[Generation, int] | None:
        """Another that is about to prefill much more of these tokens than any cache holds, and how
        many. One that waits does so for all of them, or each choice would prefill the last few."""
        for other in self._prefilling(batch):
            if other.sequence.scope == generation.sequence.scope:
                common = common_length(np.array(tokens), np.array(other.request.prompt))
                least = 1 if common in other.checkpoints else departures.LEAST_SHARED
                if common >= max(shared, self._held[other].length) + least:
                    return other, common
        return None

    def _still_waits(self, generation: Generation, batch: Sequence[Generation]) -> bool:
        """This spares comparing the prompts again for every chunk."""
        if generation not in self._waiting:
            return False
        other, length = self._waiting[generation]
        return other in self._prefilling(batch) and self._held[other].length < length

    def _prefilling(self, batch: Sequence[Generation]) -> list[Generation]:
        """Those worth waiting for. One outside the batch may itself be waiting for a place."""
        running = (each for each in batch if each in self._held and each not in self._restarted)
        return [each for each in running if not each.decoding]

    def _claim(self, generation: Generation, batch: Sequence[Generation]) -> bool:
        cache = self._held[generation]
        if cache.length in generation.checkpoints:  # first, since going on from one takes memory
            cache.checkpoint()
        request = (self._target, cache, len(generation.sequence.tokens))
        while not self.budget.claim(*request):
            losses = list(self._losses(generation, batch))
            if not losses or self.budget.shortfall(*request) > sum(size for size, _ in losses):
                if not self.residents.any_held(each for each in batch if each is not generation):
                    generation.error = self.budget.refusal(self._target, request[2])
                return False
            losses[0][1]()
        return True

    def _losses(
        self, generation: Generation, batch: Sequence[Generation]
    ) -> Iterator[tuple[int, Callable[[], None]]]:
        """What may be evicted to make room for it, cheapest first, with the bytes each frees."""
        if size := self.budget.prefix_bytes:
            yield size, self.budget.drop_prefix
        owners = self.residents.owners
        for other in reversed(owners):
            if size := sum(each.bytes_held(other.sequence) for each in _draft_models(other)):
                yield size, partial(self._release_drafts, other)
        paused = [other for other in owners if other not in batch]
        for other in (*paused, *batch[: batch.index(generation) : -1]):
            if owner := owners.get(other):
                yield owner._held[other].nbytes, partial(owner._preempt, other)
        is_oldest = not self.residents.any_held(batch[: batch.index(generation)])
        if is_oldest and generation not in self._restarted:
            cache, length = self._held[generation], len(generation.sequence.tokens)
            size = cache.nbytes + cache.growth(length) - self._target.new_cache().growth(length)
            if size > 0:
                yield size, partial(self._restart, generation)

    def _restart(self, generation: Generation) -> None:
        """Frees its checkpoints, which go only with the tokens after them. So it prefills again."""
        self._restarted.add(generation)
        self._held[generation].truncate(0)
        self._held[generation].pin([])
        generation.checkpoints.clear()
        if not generation.decoding:
            generation.counters.cached_tokens = 0

    def _preempt(self, generation: Generation) -> None:
        """Frees its caches. It resumes later by prefilling its tokens so far."""
        self.preemptions += not generation.error
        self.residents.full = True
        self._release_drafts(generation)
        self._release_cache(generation)

    def _release_drafts(self, generation: Generation) -> None:
        for drafter in _draft_models(generation):
            drafter.release(generation.sequence)

    def _release_cache(self, generation: Generation) -> None:
        if (cache := self._held.pop(generation, None)) is not None:
            del self.residents.owners[generation]
            self._restarted.discard(generation)
            self.budget.withdraw(cache)
            self.prefixes.release(generation.sequence.tokens, cache)
