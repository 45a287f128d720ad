"""Corrects each drafter's odds by what the target really went on to choose."""

import math
from collections import defaultdict
from collections.abc import Hashable

_DOUBT = 2.0  # the precision of a correction before any evidence
_MEMORY = 40.0  # the most precision that it gains, so that it can follow a change of subject


class Calibration:
    """Online logistic regression: an offset in log odds for each source, and for each kind of
    guess that the source tells apart."""

    def __init__(self) -> None:
        self._offsets = defaultdict[Hashable, float](float)
        self._precisions = defaultdict[Hashable, float](lambda: _DOUBT)

    def odds(self, source: str, kind: Hashable, claimed: float) -> float:
        return claimed * math.exp(self._offsets[source] + self._offsets[source, kind])

    def learn(self, source: str, kind: Hashable, chance: float, share: float, right: bool) -> None:
        """`share` is how much of the guess's log odds this source answers for."""
        for key in (source, (source, kind)):
            precision = min(_MEMORY, self._precisions[key] + chance * (1 - chance) * share**2)
            self._precisions[key] = precision
            moved = self._offsets[key] + (right - chance) * share / precision
            self._offsets[key] = max(-8.0, min(8.0, moved))
