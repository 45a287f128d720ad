"""Classic prompt lookup: copy what followed the latest earlier occurrence of the last tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foretell.core.sequence import SequenceState
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Proposal


@dataclass
class _Index:
    size: int = 0
    ends: dict[tuple[int, ...], int] = field(default_factory=dict)  # of each n-gram's latest use


class CopyDrafter(Drafter):
    """With no `ngram` it tries 4 tokens down to 1. With no `length` the policy chooses."""

    def __init__(self, ngram: int | None, length: int | None) -> None:
        self._ngrams = [ngram] if ngram else [4, 3, 2, 1]
        self.sources = (Source("lookup"),)
        self.fixed = length is not None
        self._length = length
        self._indexes: dict[SequenceState, _Index] = {}

    def extend(self, proposal: Proposal, floor: float) -> None:
        tokens = proposal.sequence.tokens
        index = self._indexes.setdefault(proposal.sequence, _Index())
        if index.size == len(tokens):
            return
        for end in range(index.size, len(tokens)):
            for ngram in self._ngrams:
                if ngram <= end:
                    index.ends[tuple(tokens[end - ngram : end])] = end
        index.size = len(tokens)
        for ngram in self._ngrams:
            if start := index.ends.get(tuple(tokens[-ngram:])):
                self._copy(proposal, tokens[start : start + (self._length or MOST_ROWS)], ngram)
                break

    def release(self, sequence: SequenceState) -> None:
        self._indexes.pop(sequence, None)

    def _copy(self, proposal: Proposal, tokens: Sequence[int], matched: int) -> None:
        chain = proposal.vote_for_copy(self.sources[0], tokens, matched)
        if self.fixed:
            proposal.required[self.sources[0]] = chain
