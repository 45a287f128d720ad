"""Sampling from logits in host memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from foretell.backends.native import _core
from foretell.core.protocols import Ranking
from foretell.core.sampling import Draw, Edit, Floats, Sampling


def filter_of(sampling: Sampling) -> _core.Filter:
    return _core.Filter(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)


def _apply(edit: Edit | None, row: Floats) -> None:
    if edit:
        inside = edit.tokens < len(row)
        row[edit.tokens[inside]] += edit.amounts[inside]


def edited(values: Floats, draw: Draw) -> Floats:
    """A row after all that comes before the temperature. The row itself is not changed."""
    if not draw.edits:
        return values
    values = values.copy()
    _apply(draw.bias, values)
    if draw.repeated is not None:
        tokens = draw.repeated[draw.repeated < len(values)]
        seen, penalty = values[tokens], draw.sampling.repetition_penalty
        values[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
    _apply(draw.penalty, values)
    _apply(draw.banned, values)
    if draw.forbidden is not None:
        values[draw.forbidden] = -np.inf
    return values


class NativeLogits:
    def __init__(
        self, processor: _core.Processor, values: Floats, hidden: Mapping[int, Floats] | None = None
    ) -> None:
        self._processor = processor
        self.values = values  # [row, token]
        self.hidden = hidden or {}

    def rank(self, rows: Sequence[int], draws: Sequence[Draw], count: int) -> list[Ranking]:
        values = [edited(self.values[row], draw) for row, draw in zip(rows, draws, strict=True)]
        filters, keys = [filter_of(draw.sampling) for draw in draws], [draw.key for draw in draws]
        return [Ranking(*each) for each in self._processor.rank(values, filters, keys, count)]

    def logprobs(self, row: int, tokens: Sequence[int]) -> list[float]:
        values = self.values[row]
        total = self._processor.log_sum_exp(values)
        return [float(values[token]) - total for token in tokens]

    def distribution(self, row: int, draw: Draw) -> Floats:
        values = edited(self.values[row], draw)
        weights: Floats = np.exp((values - values.max()) / draw.sampling.temperature)
        weights[values < self._processor.cutoff(values, filter_of(draw.sampling))] = 0
        weights /= weights.sum()
        return weights
