"""The tokens of one pass."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tree:
    """New nodes for a cache, each after its parent.

    A parent is an index among the cache's pending nodes followed by these; -1 is the last kept
    token.
    """

    tokens: tuple[int, ...]
    parents: tuple[int, ...]

    @staticmethod
    def chain(tokens: Sequence[int]) -> "Tree":
        return Tree(tuple(tokens), tuple(range(-1, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.tokens)
