"""What a model's pass costs on this machine, learned while it runs."""

import sys
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

# In a replay, six times this noise or ten times this drift costs under 1%.
TIMING_NOISE = 0.08  # share by which one timing is off
SPEED_DRIFT = 0.03  # share by which the machine's speed moves from one pass to the next
STALL_RATIO = 3.0  # a pass so many times slower than expected is ignored, unless the next is too

# The cost is linear in rows between these counts, and beyond the last.
_KNOTS = np.array([1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32, 40, 48, 64, 96])
_SPANS = np.append(np.diff(_KNOTS), np.inf)
_ONES = np.ones(3 + len(_KNOTS))


@lru_cache(maxsize=1024)
def _row_terms(rows: int, more: int) -> Doubles:
    """[row count][term]: a fixed part, the cache read, the attention, then each span's rows."""
    counts = np.arange(rows, rows + more + 1)[:, None]
    return np.hstack([np.ones((more + 1, 2)), counts, np.clip(counts - _KNOTS, 0, _SPANS)])


def _length_factors(cache_lengths: Sequence[int]) -> Doubles:
    """What multiplies each term, over caches of these lengths."""
    factors = _ONES.copy()
    factors[1] = read = sum(cache_lengths) / 1000
    factors[2] = read / len(cache_lengths)
    return factors


def _prior() -> tuple[Doubles, Doubles]:
    """The terms' mean and covariance, in one-row passes: the first rows are nearly free, and a
    span's slope is near that of the span before it. A few timings outweigh it."""
    mean = np.concatenate([[1, 0.05, 0.002], np.interp(_KNOTS, [4, 32], [0.005, 0.04])])
    spans = np.arange(len(_KNOTS))
    covariance = np.zeros((len(mean), len(mean)))
    covariance[:3, :3] = np.diag([0, 0.1, 0.005]) ** 2
    covariance[3:, 3:] = 0.2**2 + 0.03**2 * np.minimum.outer(spans, spans)
    return mean, covariance


_PRIOR_TERMS, _PRIOR_COVARIANCE = _prior()
_WANDER = _PRIOR_COVARIANCE / 2000  # each pass, so that old timings fade over some thousands
_LEAST_TERM = 0.001  # of the fixed part: no row is quite free


class CostModel:
    """A Kalman filter over the terms of the cost, so that drift is not mistaken for a slope."""

    def __init__(self) -> None:
        self.most_rows = 0  # of any pass so far
        self._stalled = False
        self._restart(_PRIOR_TERMS, 1.0)

    def scaled(self, size: float) -> "CostModel":
        """A first guess at another model, whose passes should take `size` times as long."""
        other = CostModel()
        other._restart(self._prices / self._prices[0], size * self._prices[0])
        other.most_rows = sys.maxsize  # so that it can tell a stall from its first pass on
        return other

    def curve(self, rows: int, more: int, cache_lengths: Sequence[int]) -> Doubles:
        """Seconds for `rows`, `rows` + 1, ... `rows` + `more`, over caches of these lengths."""
        return _row_terms(rows, more) @ (self._prices * _length_factors(cache_lengths))

    def seconds(self, rows: int, cache_lengths: Sequence[int]) -> float:
        return float(self.curve(rows, 0, cache_lengths)[0])

    def record(self, rows: int, cache_lengths: Sequence[int], seconds: float) -> None:
        features = _row_terms(rows, 0)[0] * _length_factors(cache_lengths)
        ratio = seconds / self.seconds(rows, cache_lengths)
        familiar = rows <= self.most_rows
        stalled = familiar and ratio > STALL_RATIO
        # A first pass may include any amount of warming up, and the machine itself may change.
        sped_up = ratio < 1 / STALL_RATIO and seconds < self.seconds(1, cache_lengths) / 2
        if not self.most_rows or sped_up or (stalled and self._stalled):
            self._restart(_PRIOR_TERMS, max(seconds, 1e-9) / float(features @ _PRIOR_TERMS))
            self.most_rows = rows
        if not stalled or self._stalled:
            self._update(features, seconds / self._unit, familiar=familiar)
        self.most_rows = max(self.most_rows, rows)
        self._stalled = stalled and not self._stalled

    def _restart(self, terms: Doubles, unit: float) -> None:
        """From these terms, in units of so many seconds, whose scale is known to about half."""
        self._terms, self._unit = terms.copy(), unit
        self._covariance = _PRIOR_COVARIANCE + np.outer(terms / 2, terms / 2)
        self._prices = unit * terms  # in seconds

    def _update(self, features: Doubles, cost: float, *, familiar: bool) -> None:
        self._covariance += self._terms[:, None] * (SPEED_DRIFT**2 * self._terms) + _WANDER
        expected = float(features @ self._terms)
        leverage = self._covariance @ features
        noise = TIMING_NOISE * max(min(cost, expected), _LEAST_TERM)
        variance = float(features @ leverage) + noise**2
        error = cost - expected
        if familiar:  # a slow pass of a known size is probably noise
            error = min(error, 2 * variance**0.5)
        self._terms += leverage * (error / variance)
        self._covariance -= leverage[:, None] * (leverage / variance)
        self._prices = self._unit * np.maximum(self._terms, _LEAST_TERM * abs(self._terms[0]))
        # No row is cheaper than an earlier one. Chunks of prompt, whose rows need no logits, would
        # otherwise make guesses look cheap in a batch that already uses all the arithmetic.
        self._prices[3:] = np.maximum.accumulate(self._prices[3:])
