"""The tokens that a draft scores, so that a step reads only a part of its output layer.

Tokenizers number their tokens roughly from the commonest to the rarest. So the next word is nearly
always one of the text's own, or has an id no higher than most of the words that were new to the
text lately. In a script or a jargon whose tokens come late, the shortlist grows by itself.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

RECENT = 64  # tokens that were new to the text
COVERED = 0.85  # share of them that the run of ids from 0 must hold
MARGIN = 1.25  # by which the run is then lengthened, so that it holds all of a late script
LEAST_IDS = 8192


class Shortlist:
    def __init__(self, vocab_size: int) -> None:
        self._seen = np.zeros(vocab_size, np.bool_)
        self._recent = deque([0], RECENT)

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token < len(self._seen) and not self._seen[token]:
                self._seen[token] = True
                self._recent.append(token)

    @property
    def mask(self) -> NDArray[np.bool_]:
        mask = self._seen.copy()
        end = MARGIN * sorted(self._recent)[int(COVERED * len(self._recent))]
        mask[: max(LEAST_IDS, int(end))] = True
        return mask
