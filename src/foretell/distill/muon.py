"""Muon (Jordan and others, 2024): momentum, with every direction of a matrix moved equally far.

It learns more from an example than Adam does. torch's own works in bf16, which many CPUs emulate
slowly, and on whole matrices, where a LoRA's narrow factors need only their small Gram matrices.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # iterated, it takes every singular value near to 1
_ITERATIONS = 5


class Muon:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = weights
        self._momenta = [torch.zeros_like(each) for each in weights]
        self._by_rank: dict[int, list[int]] = defaultdict(list)
        for index, each in enumerate(weights):
            self._by_rank[min(each.shape)].append(index)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The tensors themselves, so that copying into them restores it."""
        kinds = {"weights": self._weights, "momentum": self._momenta}
        return {
            f"{index}.{kind}": tensor.detach()
            for kind, tensors in kinds.items()
            for index, tensor in enumerate(tensors)
        }

    @torch.no_grad()
    def step(self, size: float) -> None:
        """Move each entry by about `size`, and clear the gradients."""
        for indices in self._by_rank.values():
            slopes = [_wide(self._slope(index)) for index in indices]
            roots = _inverse_roots(torch.stack([slope @ slope.T for slope in slopes]))
            for index, slope, root in zip(indices, slopes, roots, strict=True):
                length = size * slope.shape[1] ** 0.5
                _wide(self._weights[index]).addmm_(root, slope, alpha=-length)

    def _slope(self, index: int) -> torch.Tensor:
        """With Nesterov's look ahead. A layer that did not run has no gradient."""
        weights, momentum = self._weights[index], self._momenta[index]
        gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
        weights.grad = None
        return gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)


def _wide(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _inverse_roots(grams: torch.Tensor) -> torch.Tensor:
    """For each `m @ m.T`, a matrix that makes the rows of `m` nearly orthonormal."""
    traces = torch.einsum("nii->n", grams).view(-1, 1, 1) + 1e-30
    identity = torch.eye(grams.shape[-1], device=grams.device)
    grams, roots = grams / traces, identity * traces.rsqrt()
    first, third, fifth = _QUINTIC
    for _ in range(_ITERATIONS):
        factor = first * identity + third * grams + fifth * grams @ grams
        grams, roots = factor @ grams @ factor, factor @ roots
    return roots
