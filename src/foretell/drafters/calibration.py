"""Corrects each source's odds by what the target really went on to choose."""

import math
from collections import defaultdict
from collections.abc import Hashable

# Precision is one over the variance of a correction in log odds.
PRIOR_PRECISION = 2.0  # a drafter's own odds are trusted to about a factor of two
MOST_PRECISION = 40.0  # about 200 guesses' worth, so that it can follow a change of subject

_ALL_KINDS = object()
_LARGEST_OFFSET = 8.0  # in log odds; it keeps the odds finite


class Source:
    """One drafter's way of guessing. `name` is what a trace shows.

    It learns by online logistic regression: an offset in log odds for all its guesses, and one for
    each kind of guess that it tells apart.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._offsets = defaultdict[Hashable, float](float)
        self._precisions = defaultdict[Hashable, float](lambda: PRIOR_PRECISION)

    def odds(self, kind: Hashable, claimed: float) -> float:
        return claimed * math.exp(self._offsets[_ALL_KINDS] + self._offsets[kind])

    def learn(self, kind: Hashable, chance: float, share: float, right: bool) -> None:
        """`share` is how much of the guess's log odds this source answers for."""
        for key in (_ALL_KINDS, kind):
            gained = chance * (1 - chance) * share**2
            precision = self._precisions[key] = min(MOST_PRECISION, self._precisions[key] + gained)
            moved = self._offsets[key] + (right - chance) * share / precision
            self._offsets[key] = max(-_LARGEST_OFFSET, min(_LARGEST_OFFSET, moved))
