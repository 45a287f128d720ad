"""Guesses from a trained head, which reads the target's hidden states as well as its tokens."""

from collections.abc import Sequence

from foretell.core.protocols import Cache, HeadCache, Logits
from foretell.core.sequence import SequenceState
from foretell.drafters.draft_cache import DraftCache
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.proposal import Node, Proposal


class HeadDraftCache(DraftCache):
    """The head sees the tokens that follow the states it has. The last state is the root's."""

    def __init__(self, draft: LoadedDraft, sequence: SequenceState, settled: Sequence[int]) -> None:
        super().__init__(draft.model, draft.prefixes, draft.budget, settled, sequence.scope)
        assert isinstance(self._window.inner, HeadCache)
        self.head = self._window.inner
        self._tokens = sequence.tokens

    @property
    def lag(self) -> int:
        return 0 if self._pending else max(0, self.head.unread - 1)

    @property
    def span(self) -> int:
        return max(0, self.head.length - self.head.first - 1)

    def skip(self, count: int, most_kept: int) -> None:
        self.head.restart(count + 1)

    def release(self) -> None:
        self._settled = self._tokens  # the target may have kept its last token too
        super().release()

    def _lagging(self, count: int) -> list[int]:
        begin = self.head.length - self.head.unread + 1
        return self._tokens[begin : begin + count]


class HeadDrafter(ModelDrafter):
    def receive(
        self, sequence: SequenceState, target: Cache, logits: Logits, nodes: Sequence[int]
    ) -> None:
        cache = self._head_cache(sequence)
        if cache.claim(len(nodes) + 1):  # or it starts anew, once there is memory again
            cache.head.add(target, logits, nodes)

    def frontier(self, proposal: Proposal, floor: float) -> list[Node]:
        """A node needs its parent's state, and the root needs the target's last."""
        if self._head_cache(proposal.sequence).head.length != proposal.length - 1:
            return []
        expanded = self._state(proposal.sequence).expanded
        ready = {proposal.root, *(child for node in expanded for child in node.children.values())}
        return [node for node in super().frontier(proposal, floor) if node in ready]

    def _new_cache(self, sequence: SequenceState, settled: Sequence[int]) -> DraftCache:
        return HeadDraftCache(self.draft, sequence, settled)

    def _head_cache(self, sequence: SequenceState) -> HeadDraftCache:
        cache = self.cache(sequence)
        assert isinstance(cache, HeadDraftCache)
        return cache
