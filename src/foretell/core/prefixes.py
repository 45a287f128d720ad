"""Finished sequences' caches, kept for prompts that start the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from foretell.core.protocols import Reusable
from foretell.core.sampling import Ids

_Cache = TypeVar("_Cache", bound=Reusable)


@dataclass(frozen=True)
class _Entry(Generic[_Cache]):
    tokens: Ids
    cache: _Cache


def _common_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class PrefixCache(Generic[_Cache]):
    """Holds up to `limit` bytes, newest first; with None, only the newest cache at any size."""

    def __init__(self, new_cache: Callable[[], _Cache], limit: int | None) -> None:
        self._new_cache = new_cache
        self._limit = limit
        self._entries: list[_Entry[_Cache]] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.cache.nbytes for entry in self._entries)

    def shared_length(self, tokens: Sequence[int]) -> int:
        """How far `tokens` agree with a cached sequence, whether that much is reusable or not."""
        return max(self._shared_lengths(tokens), default=0)

    def acquire(self, tokens: Sequence[int]) -> _Cache:
        """A cache of the caller's own that holds as long a prefix of `tokens` as can be had."""
        shared = zip(self._entries, self._shared_lengths(tokens), strict=True)
        lengths = [entry.cache.reusable(length) for entry, length in shared]
        if not any(lengths):
            return self._new_cache()
        return self._entries[lengths.index(max(lengths))].cache.fork(max(lengths))

    def release(self, tokens: Sequence[int], cache: _Cache) -> None:
        """Take over a cache that holds a prefix of `tokens`."""
        if self._limit is not None and cache.nbytes > self._limit:
            return
        held = np.array(tokens[: cache.length], np.int64)
        cache.truncate(len(held))
        older = [e for e in self._entries if _common_length(held, e.tokens) < len(e.tokens)]
        self._entries = [_Entry(held, cache), *older]
        while len(self._entries) > 1 and (self._limit is None or self.nbytes > self._limit):
            self._entries.pop()

    def clear(self) -> None:
        self._entries = []

    def _shared_lengths(self, tokens: Sequence[int]) -> list[int]:
        wanted = np.array(tokens, np.int64)
        return [_common_length(wanted, entry.tokens) for entry in self._entries]
