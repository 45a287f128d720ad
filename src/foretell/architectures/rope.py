"""Rotary position frequencies, by each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from foretell.core.costs import Doubles


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians a position, for each pair of rotated values
    context: int  # positions that it is good for
    scale: float = 1.0  # of the cosines and sines


class Settings(NamedTuple):
    parameters: Mapping[str, Any]  # a config's `rope_parameters`
    dim: int  # values that are rotated
    context: int  # the config's
    wanted_context: int | None  # the user's

    @property
    def trained(self) -> int:
        return int(self.parameters["original_max_position_embeddings"])

    @property
    def factor(self) -> float:
        return float(self.parameters.get("factor") or self.context / self.trained)

    @property
    def frequencies(self) -> Doubles:
        """Before any scaling."""
        return float(self.parameters["rope_theta"]) ** -(np.arange(0, self.dim, 2) / self.dim)

    def slowed(self, share: Doubles | float) -> tuple[float, ...]:
        """Each frequency goes that share of the way from its own value to value / factor."""
        share = np.clip(share, 0, 1)
        return tuple(self.frequencies * (1 - share + share / self.factor))


def _plain(settings: Settings) -> Rope:
    return Rope(tuple(settings.frequencies), settings.context)


def _linear(settings: Settings) -> Rope:
    return Rope(settings.slowed(1), settings.context)


def _llama3(settings: Settings) -> Rope:
    turns = settings.frequencies * settings.trained / math.tau
    few, many = settings.parameters["low_freq_factor"], settings.parameters["high_freq_factor"]
    return Rope(settings.slowed((many - turns) / ((many - few) or 1e-9)), settings.context)


def _proportional(settings: Settings) -> Rope:
    """Only the highest frequencies of the whole head are rotated."""
    frequencies = settings.frequencies / settings.parameters.get("factor", 1)
    frequencies[int(settings.parameters.get("partial_rotary_factor", 1) * settings.dim // 2) :] = 0
    return Rope(tuple(frequencies), settings.context)


def _yarn(settings: Settings) -> Rope:
    parameters, dim = settings.parameters, settings.dim

    def pair_with_rotations(times: float) -> float:
        return dim / 2 * math.log(settings.trained / (times * math.tau), parameters["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(settings.factor, 1))

    first = pair_with_rotations(parameters.get("beta_fast") or 32)
    last = pair_with_rotations(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    share = (np.arange(dim // 2) - first) / ((last - first) or 0.001)

    scale = parameters.get("attention_factor")
    if scale is None:
        own, overall = parameters.get("mscale"), parameters.get("mscale_all_dim")
        scale = magnitude(own) / magnitude(overall) if own and overall else magnitude(1)
    # Qwen's users switch YaRN on without raising the config's context.
    context = max(settings.context, int(settings.trained * settings.factor))
    return Rope(settings.slowed(share), context, scale)


def _longrope(settings: Settings) -> Rope:
    """transformers changes tables as a sequence grows, and runs it all again. Here one table serves
    every position, so that the text cannot depend on a draft: the long one if the user asks for
    more than the trained context."""
    long = (settings.wanted_context or 0) > settings.trained
    factors = np.array(settings.parameters["long_factor" if long else "short_factor"])
    scale = settings.parameters.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(settings.factor, 1), settings.trained))
    context = settings.context if long else settings.trained
    return Rope(tuple(settings.frequencies / factors), context, scale)


KINDS: Mapping[str, Callable[[Settings], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
