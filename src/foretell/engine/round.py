"""One round for a batch of generations.

Plain decoding is a round with an empty draft, and a chunk of prompt is a chain.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from foretell.core.budget import Budget
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Cache, Logits, Model, Step
from foretell.core.tree import Tree
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.caches import Caches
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
    def __init__(self, target: Model, prefixes: PrefixCache[Cache], budget: Budget) -> None:
        self.caches = Caches(target, prefixes, budget)
        self._target = target
        self._prices = Prices()
        self._policy = Policy(self._prices, takes_trees=target.takes_trees)

    def run_round(self, batch: Sequence[Generation]) -> None:
        """A fault in one generation's own work becomes its `error`. A fault in shared work is
        raised, and leaves every generation as it was."""
        try:
            if turns := self._turns(self.caches.schedule(batch)):
                self._run(turns)
        except Exception:
            self.caches.roll_back(batch)
            raise
        finally:
            self.caches.budget.end_round()

    def _run(self, turns: Sequence[_Turn]) -> None:
        start = time.perf_counter()
        decoding = [turn for turn in turns if turn.generation.decoding]
        drafting = {turn.proposal: turn.generation for turn in decoding if turn.proposal}

        self._prices.begin(sum(len(t.known) for t in turns), [t.cache.length for t in turns])
        chosen = self._policy.draft(drafting)
        for proposal, generation in drafting.items():
            if not self.caches.claim_tree(generation, len(chosen.intersection(proposal.nodes))):
                chosen.difference_update(proposal.nodes)

        drafted = time.perf_counter()
        taps = {tap for turn in turns for each in turn.generation.drafters for tap in each.taps}
        outputs = self._target.forward([_lay_out(turn, chosen) for turn in turns], sorted(taps))
        self._prices.record_pass(len(chosen), time.perf_counter() - drafted)

        for turn, logits in zip(turns, outputs, strict=True):
            try:
                self._finish_turn(turn, logits)
            except Exception as error:
                turn.generation.error = error

        seconds = time.perf_counter() - start
        for turn in turns:
            if turn in decoding:
                turn.generation.tally.decode_seconds += seconds
            else:
                turn.generation.tally.prefill_seconds += seconds
        if len(decoding) == self._prices.rows == len(turns):
            expected = len(turns) + sum(node.chance for node in chosen)
            self._prices.record_round(expected, seconds)

    def _turns(self, running: Mapping[Generation, Cache]) -> list[_Turn]:
        """Prompts share one chunk's worth of rows, oldest first. So does the text of a generation
        that was set aside."""
        turns = []
        room: int | None = None
        for generation, cache in running.items():
            context = generation.context
            count = unread = len(context.tokens) - cache.length
            generation.unread = 0 if generation.decoding else unread
            if unread > 1 or not generation.decoding:
                room = self._prices.prompt_rows(cache.length) if room is None else room
                # A prompt that is scored leaves its last token to a round of its own.
                wanted = unread - (generation.scoring and unread > 1)
                stops = (at - cache.length for at in generation.checkpoints if at > cache.length)
                count = min(wanted, room, *stops)
                room = room - count if count == wanted else 0
            if count:
                known = context.tokens[cache.length : cache.length + count]
                proposal = Proposal(context) if count == unread else None
                turns.append(_Turn(generation, cache, known, proposal))
        return turns

    def _finish_turn(self, turn: _Turn, logits: Logits) -> None:
        generation, cache, known, proposal = turn
        decoding, kept = generation.decoding, list(range(len(known)))
        if proposal:
            walk(generation, proposal, logits)
            generation.end_round(proposal, logits)
            kept += [len(known) - 1 + node.row for node in proposal.reached if node.row]
        elif generation.scoring:
            generation.score_prompt(cache.length, len(known), logits)
        self._policy.share_states(generation, cache, logits, kept)
        if not decoding and (proposal or len(known) > 1):  # one row says nothing of rows' price
            self._policy.read(generation, len(known))
        if proposal:
            self._policy.observe(generation, proposal, logits)
            generation.context.passes += decoding
        cache.keep(kept)


def _lay_out(turn: _Turn, chosen: Collection[Node]) -> Step:
    """Likeliest branch first, so that the path to keep usually lies in place already."""
    tokens, root = list(turn.known), len(turn.known) - 1
    parents = list(range(-1, root))
    if not turn.proposal:
        scored = len(tokens) if turn.generation.scoring else 0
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
