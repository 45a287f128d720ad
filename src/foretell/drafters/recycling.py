"""Token recycling: what the target itself recently thought would follow a token."""

import math
from collections import Counter, OrderedDict

from foretell.core.protocols import Ranking
from foretell.drafters.proposal import Vote

SUCCESSORS = 6
_MOST_ENTRIES = 50_000
_ENTRY_BYTES = 600
_RECOUNT_ROWS = 64
_TRUST = {1: 0.45, 2: 0.7}  # by tokens of context: the chance that a recorded successor follows


class SuccessorTable:
    """Every verified row feeds it, rejected guesses included, so it fills far faster than text."""

    def __init__(self) -> None:
        self._successors = OrderedDict[tuple[int, ...], dict[int, float]]()
        self._favourites = Counter[int]()  # the best token of each row
        self._common: list[Vote] = []
        self._rows = 0

    @property
    def nbytes(self) -> int:
        """An estimate."""
        return len(self._successors) * _ENTRY_BYTES

    def record(self, tail: tuple[int, ...], ranking: Ranking) -> None:
        weights = [math.exp(score - ranking.scores[0]) for score in ranking.scores]
        total = sum(weights)
        fresh = {t: weight / total for t, weight in zip(ranking.tokens, weights, strict=True)}
        for length in _TRUST:
            old = self._successors.pop(tail[-length:], None)
            self._successors[tail[-length:]] = _blend(old, fresh) if old else fresh
        while len(self._successors) > _MOST_ENTRIES:
            self._successors.popitem(last=False)
        self._favourites.update(ranking.tokens[:1])
        self._rows += 1
        if self._rows % _RECOUNT_ROWS == 0:
            commonest = self._favourites.most_common(SUCCESSORS)
            self._common = [Vote(token, count / self._rows, 0) for token, count in commonest]

    def votes(self, tail: tuple[int, ...]) -> list[Vote]:
        """By the last two tokens if they have been seen; else by one, and the commonest tokens."""
        length = 2 if tail[-2:] in self._successors else 1
        odds = _TRUST[length] / (1 - _TRUST[length])
        return [
            Vote(token, odds * chance, (length, int(4 * chance**0.5)))
            for token, chance in self._successors.get(tail[-length:], {}).items()
            if chance > 0.01
        ] + (self._common if length == 1 else [])


def _blend(old: dict[int, float], fresh: dict[int, float]) -> dict[int, float]:
    mixed = {token: 0.6 * chance for token, chance in old.items()}
    for token, chance in fresh.items():
        mixed[token] = mixed.get(token, 0) + 0.4 * chance
    if len(mixed) > SUCCESSORS:
        for token in sorted(mixed, key=mixed.__getitem__)[:-SUCCESSORS]:
            del mixed[token]
    return mixed
