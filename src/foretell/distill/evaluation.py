"""How a draft's chains would have fared on answers that are already written."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple


class Evaluation(NamedTuple):
    first_accepted: float  # the share of chains whose first token was right
    acceptance_rate: float
    tokens_per_pass: float


def evaluate(answers: Iterable[Sequence[bool]], gamma: int) -> Evaluation:
    """Each answer says, token by token, whether the draft would have guessed it from the true text.

    A chain follows the true text until its first miss, so that is all that a replay needs.
    """
    return replay([hits[at : at + gamma] for at in range(len(hits))] for hits in answers)


def replay(answers: Iterable[Sequence[Sequence[bool]]]) -> Evaluation:
    """Each answer has, for each place, whether each token of a chain from there would be right."""
    tokens = passes = chains = first = drafted = accepted = 0
    for hits in answers:
        place = 1  # the prompt's pass gives the first token
        tokens += len(hits) - 1
        while place < len(hits):
            chain = hits[place][: len(hits) - 1 - place]
            right = len(list(takewhile(bool, chain)))
            passes += 1
            chains += bool(chain)
            first += bool(right)
            drafted += len(chain)
            accepted += right
            place += right + 1
    return Evaluation(first / max(1, chains), accepted / max(1, drafted), tokens / max(1, passes))
