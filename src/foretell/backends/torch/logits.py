"""Sampling on the device that holds the logits."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch

from foretell.core.protocols import Ranking
from foretell.core.sampling import Draw, Edit, Floats, Sampling

_WORD = 0xFFFFFFFF


def gumbel(keys: Sequence[int], size: int, device: torch.device) -> torch.Tensor:
    """[key, token]: the noise of csrc/noise.h. int64 holds each 32-bit product exactly."""
    halves = torch.tensor([(key & _WORD, key >> 32) for key in keys], device=device)
    bits = torch.arange(size, device=device)
    for half in halves.T:
        bits = bits ^ half[:, None]
        bits = (bits ^ bits >> 16) * 0x21F0AAAD & _WORD
        bits = (bits ^ bits >> 15) * 0x735A2D97 & _WORD
        bits = bits ^ bits >> 15
    # float32 would round a uniform near 1 up to 1, so that half is taken from its complement.
    uniform, complement = ((part + 0.5) * 2.0**-32 for part in (bits, _WORD - bits))
    return -(-torch.where(uniform < 0.5, uniform.log(), (-complement).log1p())).log()


def _apply(edit: Edit | None, row: torch.Tensor) -> None:
    if edit:
        inside = edit.tokens < len(row)
        tokens, amounts = (
            torch.as_tensor(a[inside]).to(row.device) for a in (edit.tokens, edit.amounts)
        )
        row[tokens] += amounts


def _filtered(values: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if 0 < sampling.top_k < values.shape[-1]:
        values = _at_least(values, values.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ordered = values.topk(min(sampling.top_k or values.shape[-1], values.shape[-1])).values
        total = (values / sampling.temperature).logsumexp(-1, keepdim=True)
        short = (ordered / sampling.temperature - total).exp().cumsum(-1) < sampling.top_p
        values = _at_least(values, ordered.gather(-1, short[:, :-1].sum(-1, keepdim=True)))
    if sampling.min_p:
        reach = sampling.temperature * math.log(sampling.min_p)
        values = _at_least(values, values.amax(-1, keepdim=True) + reach)
    return values


def _at_least(values: torch.Tensor, floor: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values < floor, -math.inf)


class TorchLogits:
    hidden: Mapping[int, Floats] = MappingProxyType({})

    """The draws of one call share their sampling settings."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values  # [row, token], float32

    @torch.inference_mode()
    def rank(self, rows: Sequence[int], draws: Sequence[Draw], count: int) -> list[Ranking]:
        scores = self._processed(rows, draws)
        if temperature := draws[0].sampling.temperature:
            keys = [draw.key for draw in draws]
            scores += temperature * gumbel(keys, scores.shape[-1], scores.device)
        # `max` gives a tie to the lowest id, and `topk` makes no such promise.
        best = (
            scores.max(-1, keepdim=True)
            if count == 1
            else scores.topk(min(count, scores.shape[-1]))
        )
        rankings = []
        for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            allowed = [i for i, value in enumerate(values) if value > -math.inf]
            rankings.append(Ranking([tokens[i] for i in allowed], [values[i] for i in allowed]))
        return rankings

    @torch.inference_mode()
    def logprobs(self, row: int, tokens: Sequence[int]) -> list[float]:
        return self.values[row].log_softmax(-1)[list(tokens)].tolist()

    @torch.inference_mode()
    def distribution(self, row: int, draw: Draw) -> Floats:
        values = self._processed([row], [draw])[0]
        return ((values - values.max()) / draw.sampling.temperature).softmax(-1).cpu().numpy()

    def _processed(self, rows: Sequence[int], draws: Sequence[Draw]) -> torch.Tensor:
        values = self.values[list(rows)]  # a copy
        sampling = draws[0].sampling
        for row, draw in zip(values, draws, strict=True):
            _apply(draw.bias, row)
            if draw.repeated is not None:
                tokens = torch.as_tensor(draw.repeated[draw.repeated < len(row)]).to(row.device)
                seen, penalty = row[tokens], sampling.repetition_penalty
                row[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
            _apply(draw.penalty, row)
            _apply(draw.banned, row)
            if draw.forbidden is not None:
                row.masked_fill_(torch.as_tensor(draw.forbidden).to(row.device), -math.inf)
        return _filtered(values, sampling) if sampling.temperature else values
