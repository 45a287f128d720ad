"""Drafts from the text that the user expects the answer to resemble."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from foretell.core.sequence import SequenceState
from foretell.core.tuning import MOST_ROWS
from foretell.drafters.calibration import Source
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Proposal

PREDICTION = "prediction"
_SURE = 32  # matched tokens beyond which more say nothing
_NEAREST = 64  # occurrences tried on each side of the cursor


class _Alignment:
    """Where in the prediction the output has got to. After an edit it finds its place again."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self.length = 0  # of the sequence when it was last aligned
        self._prediction = prediction
        self._cursor = 0
        self._ends = defaultdict[int, list[int]](list)
        for position, token in enumerate(prediction):
            self._ends[token].append(position + 1)

    def find(self, sequence: SequenceState) -> tuple[int, int]:
        """The longest match of the output's end, nearest the cursor: its end and its length."""
        self.length = len(sequence.tokens)
        output = sequence.tokens[max(sequence.prompt_length, self.length - _SURE) :]
        ends = self._ends.get(output[-1], [])
        middle = bisect_left(ends, self._cursor)
        ahead, behind = ends[middle : middle + _NEAREST], ends[max(0, middle - _NEAREST) : middle]
        matches = [(end, self._matched(output, end)) for end in ahead + behind[::-1]]
        end, matched = max(matches, key=lambda match: match[1], default=(self._cursor, 1))
        if matched >= 4:
            self._cursor = end
        return end, matched

    def _matched(self, output: Sequence[int], end: int) -> int:
        for count in range(min(len(output), end)):
            if output[-1 - count] != self._prediction[end - 1 - count]:
                return count
        return _SURE if end == len(output) else min(len(output), end)  # equal from the very start


class PredictionDrafter(Drafter):
    fixed = True

    def __init__(self) -> None:
        self.sources = (Source(PREDICTION),)
        self._alignments: dict[SequenceState, _Alignment] = {}

    def serves(self, sequence: SequenceState) -> bool:
        return bool(sequence.prediction)

    def extend(self, proposal: Proposal, floor: float) -> None:
        sequence = proposal.sequence
        if sequence not in self._alignments:
            self._alignments[sequence] = _Alignment(sequence.prediction)
        if self._alignments[sequence].length < proposal.length:
            end, matched = self._alignments[sequence].find(sequence)
            copied = sequence.prediction[end : end + MOST_ROWS]
            proposal.vote_for_copy(self.sources[0], copied, matched, floor)

    def release(self, sequence: SequenceState) -> None:
        self._alignments.pop(sequence, None)
