"""Which generations have a KV cache, within the memory budget.

Text does not depend on cache hits, so any cache can be dropped and computed again. Under pressure
the cheapest to lose goes first: cached prefixes, then drafts' caches, then those of generations
whose readers have paused them, and last the newest generation's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from foretell.core import tuning
from foretell.core.budget import Budget
from foretell.core.prefixes import PrefixCache, common_length
from foretell.core.protocols import Cache, Model
from foretell.drafters.model import ModelDrafter
from foretell.engine.generation import Generation
from foretell.engine.request import Request


def _draft_models(generation: Generation) -> list[ModelDrafter]:
    return [drafter for drafter in generation.drafters if isinstance(drafter, ModelDrafter)]


def _likely_departures(request: Request) -> set[int]:
    """Where later prompts may leave this one: after its first message, as other chats with its
    system prompt do; after its last, where a template rewrites the answer; before its last token,
    as the same prompt must; and anywhere else."""
    ends = [at for at, token in enumerate(request.prompt, 1) if token in request.ends]
    return {
        *ends[:1],
        *ends[-1:],
        len(request.prompt) - 1,
        *range(0, len(request.prompt), tuning.CHECKPOINT_TOKENS),
    }


class Caches:
    def __init__(self, target: Model, prefixes: PrefixCache[Cache], budget: Budget) -> None:
        budget.add(target, prefixes)
        self.prefixes = prefixes
        self.budget = budget
        self.preemptions = 0  # how often a running generation has been preempted
        self._target = target
        self._held: dict[Generation, Cache] = {}
        self._full = False  # then nothing is admitted until a generation ends

    def __len__(self) -> int:
        return len(self._held)

    def schedule(self, batch: Sequence[Generation]) -> dict[Generation, Cache]:
        """The generations that can run now, oldest first, with memory claimed for all their tokens.

        One that does not fit even alone gets an error.
        """
        for generation in batch:
            if generation in self._held and not self._claim(generation, batch):
                self._preempt(generation)
        for generation in batch:
            if self._full and any(each in self._held for each in batch):
                break
            if generation not in self._held and not generation.error:
                self._admit(generation, batch)
        return {each: self._held[each] for each in batch if each in self._held}

    def claim_tree(self, generation: Generation, nodes: int) -> bool:
        length = len(generation.sequence.tokens) + nodes
        return self.budget.claim(self._target, self._held[generation], length)

    def roll_back(self, batch: Sequence[Generation]) -> None:
        """Undo a round that failed before any token was emitted. No kept token is lost."""
        for generation in batch:
            self._release_drafts(generation)
            if cache := self._held.get(generation):
                cache.truncate(cache.length)

    def make_way(self, generation: Generation) -> None:
        """Evicts everything else, after the system has refused this generation memory."""
        for other in list(self._held):
            if other is not generation:
                self._preempt(other)
        self._full = True
        while self.budget.prefix_bytes:
            self.budget.drop_prefix()

    def release(self, generation: Generation) -> None:
        """Frees all that an ended generation holds, even if freeing one part raises."""
        self._full = False
        with ExitStack() as stack:
            stack.callback(self._release_cache, generation)
            for drafter in generation.drafters:
                stack.callback(drafter.release, generation.sequence)

    def _admit(self, generation: Generation, batch: Sequence[Generation]) -> None:
        sequence = generation.sequence
        tokens = sequence.tokens[: len(generation.prompt_scores) if generation.scoring else -1]
        shared = self.prefixes.shared_length(tokens, sequence.scope)
        if self._waits_for_prefix(generation, tokens, shared):
            return
        cache = self._held[generation] = self.prefixes.acquire(tokens, sequence.scope)
        if not generation.decoding:
            generation.checkpoints.add(shared)
            if self._target.is_recurrent:
                generation.checkpoints |= _likely_departures(generation.request)
            generation.counters.cached_tokens = cache.length
        if not self._claim(generation, batch):
            self._full = True
            self._release_cache(generation)

    def _waits_for_prefix(self, generation: Generation, tokens: Sequence[int], shared: int) -> bool:
        """Whether another is about to prefill much more of these tokens than any cache holds.
        Once it waits, it waits for all of them, or each choice would prefill the last few."""
        for other, cache in self._held.items():
            if not other.decoding and other.sequence.scope == generation.sequence.scope:
                common = common_length(np.array(tokens), np.array(other.request.prompt))
                least = 1 if common in other.checkpoints else tuning.LEAST_SHARED
                if common >= max(shared, cache.length) + least:
                    other.checkpoints.add(common)
                    return True
        return False

    def _claim(self, generation: Generation, batch: Sequence[Generation]) -> bool:
        cache = self._held[generation]
        if cache.length in generation.checkpoints:  # first, since going on from one takes memory
            cache.checkpoint()
        request = (self._target, cache, len(generation.sequence.tokens))
        while not self.budget.claim(*request):
            losses = list(self._losses(generation, batch))
            if not losses or self.budget.shortfall(*request) > sum(size for size, _ in losses):
                if not any(each in self._held for each in batch if each is not generation):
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
        for other in reversed(self._held):
            if size := sum(each.bytes_held(other.sequence) for each in _draft_models(other)):
                yield size, partial(self._release_drafts, other)
        paused = [other for other in self._held if other not in batch]
        for other in (*paused, *batch[: batch.index(generation) : -1]):
            if other in self._held:
                yield self._held[other].nbytes, partial(self._preempt, other)

    def _preempt(self, generation: Generation) -> None:
        """Frees its caches. It resumes later by prefilling its tokens so far."""
        self.preemptions += not generation.error
        self._full = True
        self._release_drafts(generation)
        self._release_cache(generation)

    def _release_drafts(self, generation: Generation) -> None:
        for drafter in _draft_models(generation):
            drafter.release(generation.sequence)

    def _release_cache(self, generation: Generation) -> None:
        if (cache := self._held.pop(generation, None)) is not None:
            self.budget.withdraw(cache)
            self.prefixes.release(generation.sequence.tokens, cache)
