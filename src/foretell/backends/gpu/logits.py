"""Sampling from logits that stay on the GPU.

The draws are not known until a pass has ended, so the pass reads back a summary that settles nearly
any draw: of each bucket of tokens, the best two and a bound on the rest. Where the bounds leave a
doubt, that row is read whole. Either way the result is that of the CPU's sampler on the whole row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.backends.gpu.sizes import BUCKETS, NONE
from foretell.backends.native.logits import NativeLogits, edited, filter_of
from foretell.backends.native.model import Processor
from foretell.core.protocols import Ranking
from foretell.core.sampling import Draw, Floats, Sampling

BUCKET = np.dtype([("tokens", "<u4", 2), ("logits", "<f4", 2), ("bound", "<f4"), ("rest", "<f4")])
_ROUNDING = 1e-5  # more than the share by which a sum over the vocabulary is off


class Row:
    def __init__(
        self, processor: Processor, size: int, buckets: NDArray[Any], read: Callable[[], Any]
    ) -> None:
        self._processor, self._size, self._buckets, self._read = processor, size, buckets, read

    @cached_property
    def whole(self) -> NativeLogits:
        return NativeLogits(self._processor, np.frombuffer(self._read(), np.float32)[None])

    def rank(self, draw: Draw, count: int) -> Ranking:
        if not draw.edits and not draw.sampling.temperature and count <= len(self._leaders):
            tokens, logits = (each[self._leaders[:count]].tolist() for each in self._known)
            return Ranking(tokens, logits)
        settled = None if _raises_logits(draw) else self._settled(draw, count)
        return settled or self.whole.rank([0], [draw], count)[0]

    def logprob(self, token: int) -> float:
        tokens, logits, *_ = self._buckets[token % BUCKETS]
        logit = logits[int(tokens[1] == token)] if token in tokens else self.whole.values[0, token]
        return float(logit) - self._log_sum_exp

    @cached_property
    def _known(self) -> tuple[NDArray[np.uint32], Floats]:
        """Tokens, and their logits."""
        tokens, logits = self._buckets["tokens"].ravel(), self._buckets["logits"].ravel()
        return tokens[tokens != NONE], logits[tokens != NONE]

    @cached_property
    def _ceiling(self) -> float:
        """Of the logits that are not known."""
        return float(self._buckets["bound"].max())

    @cached_property
    def _leaders(self) -> NDArray[np.intp]:
        """Which of the known tokens beat all the unknown, best first."""
        tokens, logits = self._known
        above = np.flatnonzero(logits > self._ceiling)
        return np.asarray(above[np.lexsort((tokens[above], -logits[above]))], np.intp)

    @cached_property
    def _log_sum_exp(self) -> float:
        logits = self._known[1]
        top = float(logits.max(initial=self._ceiling))
        return top + float(np.log(_mass(logits, top, 1) + self._unknown_mass(top, 1)))

    def _unknown_mass(self, top: float, temperature: float) -> float:
        """Exact at a temperature of 1, and too high at any other."""
        counts = self._buckets["rest"] if temperature <= 1 else self._size / BUCKETS
        return _mass(self._buckets["bound"], top, temperature, counts)

    def _settled(self, draw: Draw, count: int) -> Ranking | None:
        """Ranks the tokens that the filters may keep, with each unknown one at its bound. That is
        the true ranking if all in it are known, and sure to be kept."""
        tokens, sampling = self._known[0], draw.sampling
        values = np.resize(self._buckets["bound"], self._size)
        values[tokens] = self._known[1]
        values, surely_kept = edited(values, draw), -math.inf
        if sampling.temperature and (sampling.top_k or sampling.top_p < 1 or sampling.min_p):
            known = values[tokens]
            if (top := float(known.max(initial=-math.inf))) <= self._ceiling:
                return None
            cutoff = self._processor.cutoff(known, filter_of(sampling))
            surely_kept = max(cutoff, math.nextafter(self._ceiling, math.inf))
            values[values < self._lowest_cutoff(known, top, sampling)] = -np.inf
        unfiltered = Draw(Sampling(temperature=sampling.temperature), draw.key)
        (ranking,) = NativeLogits(self._processor, values[None]).rank([0], [unfiltered], count)
        is_known = all(each in self._buckets["tokens"][each % BUCKETS] for each in ranking.tokens)
        least = float(values[ranking.tokens].min(initial=math.inf))
        return ranking if is_known and least >= surely_kept else None

    def _lowest_cutoff(self, known: Floats, top: float, sampling: Sampling) -> float:
        """The unknown tokens add to the total, so top-p keeps more of the known."""
        least = self._processor.cutoff(known, filter_of(replace(sampling, top_p=1, min_p=0)))
        mass = _mass(known[known >= least], top, sampling.temperature)
        unknown = 0 if least > self._ceiling else self._unknown_mass(top, sampling.temperature)
        wider = sampling.top_p * (1 + unknown / mass + _ROUNDING)
        return self._processor.cutoff(known, filter_of(replace(sampling, top_p=wider)))


class GpuLogits:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self.hidden = rows, dict[int, Floats]()

    @property
    def values(self) -> Floats:
        """[row, token]. It reads every row back."""
        return np.vstack([row.whole.values for row in self._rows])

    def rank(self, rows: Sequence[int], draws: Sequence[Draw], count: int) -> list[Ranking]:
        return [self._rows[row].rank(draw, count) for row, draw in zip(rows, draws, strict=True)]

    def logprobs(self, row: int, tokens: Sequence[int]) -> list[float]:
        return [self._rows[row].logprob(token) for token in tokens]

    def distribution(self, row: int, draw: Draw) -> Floats:
        return self._rows[row].whole.distribution(0, draw)


def _mass(logits: Floats, top: float, temperature: float, counts: Any = 1) -> float:
    return float(np.sum(counts * np.exp((logits.astype(np.float64) - top) / temperature)))


def _raises_logits(draw: Draw) -> bool:
    """Then an unknown token could pass its bound."""
    edits = (edit.amounts for edit in (draw.bias, draw.penalty) if edit)
    return draw.sampling.repetition_penalty < 1 or any((each > 0).any() for each in edits)
