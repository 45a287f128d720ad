"""One round for a batch of generations.

Plain decoding is a round with an empty draft, and a chunk of prompt is a chain.
"""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Cache, Logits, Model, Step
from foretell.core.tree import Tree
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.generation import Generation
from foretell.engine.policy import Policy
from foretell.engine.prices import Prices
from foretell.engine.verify import walk


class _Turn(NamedTuple):
    """A generation's part in a round."""

    generation: Generation
    cache: Cache
    known: list[int]  # tokens that the cache lacks: a chunk of prompt, or the last one emitted
    proposal: Proposal | None  # None until the known tokens reach the end of the prompt


class Loop:
    def __init__(self, target: Model, prefixes: PrefixCache[Cache]) -> None:
        self.prefixes = prefixes
        self._target = target
        self._prices = Prices()
        self._policy = Policy(self._prices, takes_trees=target.takes_trees)
        self._caches: dict[Generation, Cache] = {}

    def run_round(self, batch: Sequence[Generation]) -> None:
        start = time.perf_counter()
        turns = self._turns(batch)
        decoding = [turn for turn in turns if turn.generation.decoding]

        self._prices.begin(sum(len(t.known) for t in turns), [t.cache.length for t in turns])
        chosen = self._policy.draft({t.proposal: t.generation for t in decoding if t.proposal})

        drafted = time.perf_counter()
        outputs = self._target.forward([_lay_out(turn, chosen) for turn in turns])
        self._prices.record_pass(len(chosen), time.perf_counter() - drafted)

        for turn, logits in zip(turns, outputs, strict=True):
            self._finish_turn(turn, logits)

        seconds = time.perf_counter() - start
        for turn in turns:
            if turn in decoding:
                turn.generation.tally.decode_seconds += seconds
            else:
                turn.generation.tally.prefill_seconds += seconds
        if len(decoding) == len(turns):
            expected = len(turns) + sum(node.chance for node in chosen)
            self._prices.record_round(expected, seconds)

    def release(self, generation: Generation) -> None:
        """Free what it holds, at any point. It can run again, from its tokens so far."""
        for drafter in generation.drafters:
            drafter.release(generation.context)
        if (cache := self._caches.pop(generation, None)) is not None:
            self.prefixes.release(generation.context.tokens, cache)

    @property
    def caches_held(self) -> int:
        return len(self._caches)

    def _turns(self, batch: Sequence[Generation]) -> list[_Turn]:
        """Prompts share one chunk's worth of rows, oldest first."""
        turns = []
        room: int | None = None
        for generation in batch:
            context = generation.context
            if room == 0 and not generation.decoding:
                continue
            cache = self._cache_of(generation)
            # Later prompts are likeliest to depart from this one where it ends, and where it
            # departed from an earlier one.
            if cache.length in (generation.shared_length, context.prompt_length):
                cache.checkpoint()
            count = len(context.tokens) - cache.length
            generation.unread = 0 if generation.decoding else count
            if not generation.decoding:
                if cache.length < generation.shared_length:
                    count = generation.shared_length - cache.length
                room = self._prices.prompt_rows(cache.length) if room is None else room
                # A prompt that is scored leaves its last token to a round of its own.
                count = min(count - (generation.request.score_prompt and count > 1), room)
                room -= count
            known = context.tokens[cache.length : cache.length + count]
            complete = cache.length + count == len(context.tokens)
            proposal = Proposal(context) if complete else None
            turns.append(_Turn(generation, cache, known, proposal))
        return turns

    def _cache_of(self, generation: Generation) -> Cache:
        if generation not in self._caches:
            skippable = -1
            if generation.request.score_prompt and not generation.decoding:
                skippable = len(generation.prompt_scores)
            tokens = generation.context.tokens[:skippable]
            self._caches[generation] = self.prefixes.acquire(tokens)
            if not generation.decoding:
                generation.shared_length = self.prefixes.shared_length(tokens)
                generation.tally.cached_tokens = self._caches[generation].length
        return self._caches[generation]

    def _finish_turn(self, turn: _Turn, logits: Logits) -> None:
        generation, cache, known, proposal = turn
        decoding = generation.decoding
        if not decoding and (proposal or len(known) > 1):  # one row says nothing of rows' price
            self._policy.read(generation, len(known))
        path = []
        if proposal:
            walk(generation, proposal, logits)
            generation.end_round(proposal, logits)
            path = [len(known) - 1 + node.row for node in proposal.reached if node.row]
            self._policy.observe(generation, proposal, logits)
            generation.context.passes += decoding
        elif generation.request.score_prompt:
            generation.score_prompt(cache.length, len(known), logits)
        cache.keep([*range(len(known)), *path])


def _lay_out(turn: _Turn, chosen: Collection[Node]) -> Step:
    """Likeliest branch first, so that the path to keep usually lies in place already."""
    tokens, root = list(turn.known), len(turn.known) - 1
    parents = list(range(-1, root))
    if not turn.proposal:
        scored = len(tokens) if turn.generation.request.score_prompt else 0
        return Step(turn.cache, Tree.chain(tokens), scored)
    waiting = [(turn.proposal.root, -1)]
    while waiting:
        node, parent = waiting.pop()
        if node.path:
            tokens.append(node.token)
            parents.append(parent)
        node.row = len(tokens) - 1 - root
        children = sorted(
            (c for c in node.children.values() if c in chosen), key=lambda c: c.chance
        )
        waiting += [(child, len(tokens) - 1) for child in children]
    return Step(turn.cache, Tree(tuple(tokens), tuple(parents)), len(tokens) - root)
