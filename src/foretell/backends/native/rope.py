"""Rotary position frequencies, by each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from foretell.core.costs import Doubles

Parameters = Mapping[str, Any]


class Rotation(NamedTuple):
    frequencies: Doubles  # radians a position, for each pair of a head's values
    scale: float = 1.0


def _plain(parameters: Parameters, dim: int) -> Rotation:
    return Rotation(float(parameters["rope_theta"]) ** -(np.arange(0, dim, 2) / dim))


def _slowed(parameters: Parameters, dim: int, share: Doubles | float) -> Doubles:
    """Each frequency goes that share of the way from its own value to value / factor."""
    share = np.clip(share, 0, 1)
    return _plain(parameters, dim).frequencies * (1 - share + share / float(parameters["factor"]))


def _linear(parameters: Parameters, dim: int) -> Rotation:
    return Rotation(_slowed(parameters, dim, 1))


def _llama3(parameters: Parameters, dim: int) -> Rotation:
    trained = parameters["original_max_position_embeddings"]
    turns = _plain(parameters, dim).frequencies * trained / math.tau
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return Rotation(_slowed(parameters, dim, (many - turns) / ((many - few) or 1e-9)))


def _yarn(parameters: Parameters, dim: int) -> Rotation:
    def pair_that_turns(times: float) -> float:
        period = parameters["original_max_position_embeddings"] / (times * math.tau)
        return dim / 2 * math.log(period, parameters["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters["factor"], 1))

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    share = (np.arange(dim // 2) - first) / ((last - first) or 0.001)

    scale = parameters.get("attention_factor")
    if scale is None:
        own, overall = parameters.get("mscale"), parameters.get("mscale_all_dim")
        scale = magnitude(own) / magnitude(overall) if own and overall else magnitude(1)
    return Rotation(_slowed(parameters, dim, share), scale)


KINDS: Mapping[str, Callable[[Parameters, int], Rotation]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
