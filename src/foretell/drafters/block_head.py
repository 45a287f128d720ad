"""Blocks from a trained head, which sees the earlier text only as the target's hidden states."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

from foretell.core.protocols import BlockCache, Cache, Logits, Slots, Step
from foretell.core.sequence import SequenceState
from foretell.core.tree import Tree
from foretell.drafters.block import Block, BlockDrafter
from foretell.drafters.calibration import Source
from foretell.drafters.draft_cache import DraftCache, Path
from foretell.drafters.model import LoadedDraft
from foretell.drafters.proposal import Node, Proposal, Vote
from foretell.drafters.views import Forecast

_MOST_CONFIDENCE = 6.0  # in log odds, either way


class BlockDraftCache(DraftCache):
    """It never lags: what the head has not been given, it cannot read later."""

    def __init__(self, draft: LoadedDraft, sequence: SequenceState, settled: Sequence[int]) -> None:
        super().__init__(draft.model, draft.prefixes, draft.budget, settled, sequence.scope)
        assert isinstance(self._window.inner, BlockCache)
        self.head = self._window.inner
        self._tokens, self._disk = sequence.tokens, draft.disk
        if self._disk and not self.head.first and self.claim(len(settled) - self.span):
            self._disk.restore(self.head.write_keys(), settled, self._scope)

    @property
    def lag(self) -> int:
        return 0

    @property
    def span(self) -> int:
        return self.head.length - self.head.first

    def add(self, target: Cache, logits: Logits, nodes: Sequence[int]) -> None:
        if self.claim(len(nodes)):  # or it starts anew, once there is memory again
            self.head.add(target, logits, nodes)
            self._checkpoint()

    def store(self, length: int, seconds: float) -> None:
        if self._disk and not self.head.first and length <= self.head.length:
            self._disk.save(self.head.write_keys(), self._tokens[:length], self._scope, seconds)

    def skip(self, count: int, most_kept: int) -> None:
        self.head.restart(self.head.length)

    def step(self, paths: Iterable[Path], *, short: bool) -> tuple[Step, list[Path]]:
        (block,) = paths
        mask = self._mask(block[:1]) if short else None
        return Step(self.head, Tree.chain(block), len(block), mask), []

    def settle(self, tokens: Sequence[int]) -> None:
        super().settle(tokens)
        if self._shortlist:
            self._shortlist.add(tokens)

    def release(self) -> None:
        self._settled = self._tokens  # the target may have kept its last token too
        super().release()


class BlockHeadDrafter(BlockDrafter):
    def __init__(
        self, draft: LoadedDraft, gamma: int | None = None, confidence: float | None = None
    ) -> None:
        super().__init__(draft, gamma, confidence)
        self.slots = min(self.slots, draft.slots)
        self.sources = (*self.sources, Source("model"))  # the second is a confidence head's

    def receive(
        self, sequence: SequenceState, target: Cache, logits: Logits, nodes: Sequence[int]
    ) -> None:
        self._head_cache(sequence).add(target, logits, nodes)

    def store(self, sequence: SequenceState, length: int, seconds: float) -> None:
        if sequence in self._states:
            self._head_cache(sequence).store(length, seconds)

    def can_run(self, proposal: Proposal) -> bool:
        has_states = self._head_cache(proposal.sequence).head.length == proposal.length - 1
        return has_states and super().can_run(proposal)

    def _grow(self, block: Block, proposal: Proposal, nodes: Sequence[Node]) -> None:
        logits = cast(Slots, block.logits)
        slots, tokens = [len(node.path) for node in nodes], [node.token for node in nodes]
        forecast = Forecast([node.path for node in nodes], *logits.after(slots, tokens))
        self._expand(proposal, nodes, forecast)
        for node, confidence in zip(nodes, logits.confidences(slots, tokens), strict=False):
            if block.best.get(node.path) in node.children:
                bounded = max(-_MOST_CONFIDENCE, min(_MOST_CONFIDENCE, confidence))
                vote = Vote(block.best[node.path], math.exp(bounded), round(bounded))
                proposal.vote(node, self.sources[1], [vote])

    def _new_cache(self, sequence: SequenceState, settled: Sequence[int]) -> DraftCache:
        return BlockDraftCache(self.draft, sequence, settled)

    def _head_cache(self, sequence: SequenceState) -> BlockDraftCache:
        return cast(BlockDraftCache, self.cache(sequence))
