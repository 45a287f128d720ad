"""Counts of what followed each recent run of tokens."""

import heapq
from collections.abc import Sequence

from foretell.drafters.proposal import Vote

# For each length of match, the count given to "something else follows this time".
_ESCAPES = {1: 4.0, 2: 1.8, 3: 1.0, 5: 0.5, 8: 0.2, 16: 0.07}
LONGEST = max(_ESCAPES)
_MOST_VOTES = 4
_TOKEN_BYTES = 2000  # a small dictionary for each length of match


class SuffixIndex:
    """Each token is indexed once. Runs are keyed by hash: a collision only makes a poor guess."""

    def __init__(self) -> None:
        self.size = 0
        self._followers: dict[int, dict[int, int]] = {}

    @property
    def nbytes(self) -> int:
        """An estimate."""
        return self.size * _TOKEN_BYTES

    def add(self, tokens: Sequence[int], positions: range) -> None:
        """Index the tokens at these positions as the followers of what precedes them."""
        for position in positions:
            token, tail = tokens[position], tuple(tokens[max(0, position - LONGEST) : position])
            for length in _ESCAPES:
                if length <= position:
                    counts = self._followers.setdefault(hash(tail[-length:]), {})
                    counts[token] = counts.pop(token, 0) + 1  # the latest goes last
        self.size += len(positions)

    def votes(self, tail: tuple[int, ...], origin: str) -> list[Vote]:
        """Guesses from the longest match, and from shorter ones with the probability left."""
        matches = []
        for length in _ESCAPES:
            counts = self._followers.get(hash(tail[-length:])) if length <= len(tail) else None
            if counts is None:
                break
            matches.append((length, counts))
        chances: dict[int, tuple[float, tuple[str, int, bool]]] = {}
        left = 1.0
        for length, counts in reversed(matches):
            unseen = {t: count for t, count in reversed(counts.items()) if t not in chances}
            unit = left / (sum(unseen.values()) + _ESCAPES[length])
            kind = (origin, length, bool(chances))
            for token in heapq.nlargest(_MOST_VOTES - len(chances), unseen, unseen.__getitem__):
                chances[token] = (unit * unseen[token], kind)
                left -= unit * unseen[token]
            if len(chances) == _MOST_VOTES or left < 0.2:
                break
        return [Vote(token, chance / left, kind) for token, (chance, kind) in chances.items()]
