"""What each sequence contributes to a round: a chunk of prefill, or its last token and a tree."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from foretell.core.costs import CostModel
from foretell.core.protocols import Cache, Step
from foretell.core.tree import Tree
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.generation import Generation

CHUNK_SECONDS = 0.5  # for one chunk of prompt; it bounds the wait of other requests, and of Ctrl-C
CHUNK_PASSES = 3  # of one row, if that is longer, or a slow model would mostly reread its weights
CHUNK_ROWS = range(12, 193, 12)  # multiples of the kernels' tiles


class Scheduled(NamedTuple):
    generation: Generation
    cache: Cache
    known: list[int]  # tokens that the cache lacks: a chunk of prompt, or the last one emitted
    proposal: Proposal | None  # None until the known tokens reach the end of the prompt

    def step(self, chosen: Collection[Node]) -> Step:
        if self.proposal:
            tree = self.proposal.lay_out(self.known, chosen)
            return Step(self.cache, tree, len(self.proposal.rows))
        return Step(self.cache, Tree.chain(self.known), len(self.known) * self.generation.scoring)


def build_batch(running: Mapping[Generation, Cache], costs: CostModel) -> list[Scheduled]:
    """Chunked prefill: prompts share one chunk's worth of rows, oldest first. A generation that was
    preempted prefills its text in the same way."""
    batch = []
    room: int | None = None
    for generation, cache in running.items():
        sequence = generation.sequence
        count = missing = len(sequence.tokens) - cache.length
        if missing > 1 or not generation.decoding:
            room = _chunk_rows(costs, cache.length) if room is None else room
            # A prompt that is scored leaves its last token to a round of its own.
            wanted = missing - (generation.scoring and missing > 1)
            places = generation.checkpoints | generation.unsaved
            stops = (at - cache.length for at in places if at > cache.length)
            count = min(wanted, room, *stops)
            room = room - count if count == wanted else 0
        if count:
            known = sequence.tokens[cache.length : cache.length + count]
            proposal = Proposal(sequence) if count == missing else None
            batch.append(Scheduled(generation, cache, known, proposal))
    return batch


def prefill_seconds(costs: CostModel, begin: int, end: int) -> float:
    """For the tokens between these lengths."""
    middle = (begin + end) // 2
    rows = max(CHUNK_ROWS[0], _chunk_rows(costs, middle))
    return (end - begin) / rows * costs.seconds(rows, [middle])


def _chunk_rows(costs: CostModel, cache_length: int) -> int:
    if costs.most_rows < CHUNK_ROWS[0]:
        # One row and then a few show what a pass and a row cost, before any draft is priced.
        return CHUNK_ROWS[1] if costs.most_rows else 1
    seconds = costs.curve(1, CHUNK_ROWS[-1], [cache_length])
    limit = max(CHUNK_SECONDS, CHUNK_PASSES * seconds[0])
    return max((size for size in CHUNK_ROWS if seconds[size - 1] <= limit), default=CHUNK_ROWS[0])
