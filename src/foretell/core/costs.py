"""What a model's pass costs on this machine, learned while it runs."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

# The cost is linear in rows between these counts, and beyond the last.
_KNOTS = np.array([1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96])
_SPANS = np.append(np.diff(_KNOTS), np.inf)
_ONES = np.ones(3 + len(_KNOTS))
_NOISE = 0.08  # of one timing
_DRIFT = 0.03  # of the machine's speed, from one pass to the next


@lru_cache(maxsize=1024)
def _row_terms(rows: int, more: int) -> Doubles:
    """[row count][term]: a fixed part, the cache read, the attention, then each span's rows."""
    counts = np.arange(rows, rows + more + 1)[:, None]
    return np.hstack([np.ones((more + 1, 2)), counts, np.clip(counts - _KNOTS, 0, _SPANS)])


def _context_factors(contexts: Sequence[int]) -> Doubles:
    """What multiplies each term, over caches of these lengths."""
    factors = _ONES.copy()
    factors[1] = read = sum(contexts) / 1000
    factors[2] = read / len(contexts)
    return factors


def _prior() -> tuple[Doubles, Doubles]:
    """In one-row passes. A span's slope is probably near the slope of the span before it."""
    mean = np.concatenate([[1, 0.05, 0.002], np.interp(_KNOTS, [4, 32], [0.005, 0.04])])
    spans = np.arange(len(_KNOTS))
    covariance = np.zeros((len(mean), len(mean)))
    covariance[:3, :3] = np.diag([0, 0.1, 0.005]) ** 2
    covariance[3:, 3:] = 0.2**2 + 0.03**2 * np.minimum.outer(spans, spans)
    return mean, covariance


class CostModel:
    """A Kalman filter over the terms of the cost, so that drift is not mistaken for a slope."""

    def __init__(self) -> None:
        self.most_rows = 0  # of any pass so far
        self._terms, self._covariance = _prior()
        self._wander = self._covariance / 2000
        self._unit = 1.0  # seconds
        self._prices = self._terms  # in seconds
        self._stalled = False

    def curve(self, rows: int, more: int, contexts: Sequence[int]) -> Doubles:
        """Seconds for `rows`, `rows` + 1, ... `rows` + `more`, over caches of these lengths."""
        return _row_terms(rows, more) @ (self._prices * _context_factors(contexts))

    def seconds(self, rows: int, contexts: Sequence[int]) -> float:
        return float(self.curve(rows, 0, contexts)[0])

    def best_count(
        self, rows: int, contexts: Sequence[int], worths: Sequence[float], rate: float
    ) -> tuple[int, float]:
        """How many of the further rows to add, and the profit of the whole pass then.

        Worths and profit are in tokens, and a second costs `rate` tokens.
        """
        profits = np.cumsum([0.0, *worths]) - rate * self.curve(rows, len(worths), contexts)
        count = int(profits.argmax())
        return count, float(profits[count])

    def record(self, rows: int, contexts: Sequence[int], seconds: float) -> None:
        features = _row_terms(rows, 0)[0] * _context_factors(contexts)
        ratio = seconds / self.seconds(rows, contexts)
        familiar = rows <= self.most_rows
        stalled = familiar and ratio > 3
        # A first pass may include any amount of warming up, and the machine itself may change.
        if (
            not self.most_rows
            or (ratio < 1 / 3 and seconds < self.seconds(1, contexts) / 2)
            or (stalled and self._stalled)
        ):
            self._terms, self._covariance = _prior()
            self._covariance += 0.5**2 * np.outer(self._terms, self._terms)
            self._unit = max(seconds, 1e-9) / float(features @ self._terms)
            self.most_rows = rows
        if not stalled or self._stalled:
            self._update(features, seconds / self._unit, familiar=familiar)
        self.most_rows = max(self.most_rows, rows)
        self._stalled = stalled and not self._stalled

    def _update(self, features: Doubles, cost: float, *, familiar: bool) -> None:
        self._covariance += self._terms[:, None] * (_DRIFT**2 * self._terms) + self._wander
        expected = float(features @ self._terms)
        leverage = self._covariance @ features
        variance = float(features @ leverage) + (_NOISE * max(min(cost, expected), 1e-3)) ** 2
        error = cost - expected
        if familiar:  # then a slow pass is more likely a hiccup than news
            error = min(error, 2 * variance**0.5)
        self._terms += leverage * (error / variance)
        self._covariance -= leverage[:, None] * (leverage / variance)
        least = 0.001 * abs(self._terms[0])  # no row is quite free
        self._prices = self._unit * np.maximum(self._terms, least)
