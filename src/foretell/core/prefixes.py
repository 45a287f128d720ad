"""The prefix cache: KV caches that are reused by prompts that start the same way."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from foretell.core.protocols import Reusable
from foretell.core.sampling import Ids

_Cache = TypeVar("_Cache", bound=Reusable)

_MOST_ENTRIES = 256  # each is compared with every new prompt


@dataclass(frozen=True)
class _Entry(Generic[_Cache]):
    tokens: Ids
    cache: _Cache
    scope: Hashable


def common_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class PrefixCache(Generic[_Cache]):
    """The caches of running sequences, and up to `limit` bytes of finished ones, newest first.

    With no limit, only the budget evicts them. Each cache serves only its own scope, and which one
    is evicted never depends on another scope's tokens.
    """

    def __init__(self, new_cache: Callable[[], _Cache], limit: int | None) -> None:
        self._new_cache = new_cache
        self._limit = sys.maxsize if limit is None else limit
        self._finished: list[_Entry[_Cache]] = []
        self._running: dict[int, _Entry[_Cache]] = {}  # by the cache's id

    @property
    def nbytes(self) -> int:
        """Of finished sequences. Memory that several share counts for each."""
        return sum(entry.cache.nbytes for entry in self._finished)

    def shared_length(self, tokens: Sequence[int], scope: Hashable = None) -> int:
        """How far `tokens` agree with a cached sequence, whether that much is reusable or not."""
        return max((length for length, _ in self._matches(tokens, scope)), default=0)

    def acquire(self, tokens: Sequence[int], scope: Hashable = None) -> _Cache:
        """A cache of the caller's own that holds as long a prefix of `tokens` as can be had.

        The caller must go on to fill it with `tokens`.
        """
        hits = [(each.reusable(length), each) for length, each in self._matches(tokens, scope)]
        length, best = max(hits, key=lambda hit: hit[0], default=(0, None))
        cache = best.fork(length) if best and length else self._new_cache()
        self._running[id(cache)] = _Entry(np.array(tokens, np.int64), cache, scope)
        return cache

    def release(self, tokens: Sequence[int], cache: _Cache) -> None:
        """Take back a cache from `acquire`, which now holds a prefix of `tokens`."""
        scope = self._running.pop(id(cache)).scope
        cache.truncate(length := cache.length)
        while length and cache.nbytes > self._limit:  # then it keeps its start
            length = cache.reusable(length * self._limit // cache.nbytes)
            cache = cache.fork(length) if length else cache
        if not length:
            return
        held = np.array(tokens[:length], np.int64)
        older = [
            entry
            for entry in self._finished
            if entry.scope != scope or common_length(held, entry.tokens) < len(entry.tokens)
        ]
        self._finished = [_Entry(held, cache, scope), *older][:_MOST_ENTRIES]
        while self.nbytes > self._limit:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self._finished.pop()

    def clear(self) -> None:
        self._finished = []

    def _matches(self, tokens: Sequence[int], scope: Hashable) -> Iterator[tuple[int, _Cache]]:
        wanted = np.array(tokens, np.int64)
        for entry in (*self._finished, *self._running.values()):
            if entry.scope == scope:
                yield common_length(wanted, entry.tokens[: entry.cache.length]), entry.cache
