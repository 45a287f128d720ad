"""The prefix cache on disk, which outlasts the process.

Each block of a KV cache is a file, which begins with the tokens of its page. It is named by a hash
of the scope and all earlier tokens, so prompts that start alike share their files. Anything that is
missing or damaged is computed again.
"""

import hashlib
import logging
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foretell.core.cache_folder import CacheFolder, file_size
from foretell.core.prefixes import common_length
from foretell.core.protocols import Cache, Storable
from foretell.core.sampling import Ids

log = logging.getLogger("foretell")

LEAST_SECONDS = 1.0  # that reading a prefix again must take, for it to be kept

# The hash of what precedes the page, the state, the beginning, the count of tokens, and their hash.
_NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)-(\d\d?)-([0-9a-f]+)")
Place = tuple[int, int]  # a block's state and beginning


class _Found(NamedTuple):
    reach: int  # how far the tokens that it was computed from agree with those wanted
    path: Path
    head: bytes


class DiskPrefixes:
    """Those of one model. `identity` covers all that decides the bits of its caches."""

    def __init__(
        self, folder: CacheFolder, name: str, identity: str, limit: int, *, keeps_all: bool
    ) -> None:
        self.nbytes = 0  # at most so much memory is held for caches that wait to be written
        self._folder = folder
        label = re.sub(r"[^\w.-]+", "_", Path(name).name)[:60]
        self._path = folder.path / f"{label}-{identity[:8]}"
        self._identity = identity
        self._limit = limit
        self._keeps_all = keeps_all
        self._writer: threading.Thread | None = None  # the latest; each waits for the one before
        self._has_failed = False
        folder.sweep()

    def allowed(self, instructions: int) -> int:
        """The most tokens that may be written, of a text whose first so many are no user's."""
        return sys.maxsize if self._keeps_all else instructions

    def restore(self, cache: Cache, tokens: Sequence[int], scope: Hashable) -> int:
        """Lengthens a cache that holds the first of `tokens`. Returns how far they agree with a
        stored text, whether that much could be restored or not."""
        assert isinstance(cache, Storable)
        found = self._find(cache, np.array(tokens, np.int64), scope)
        reaches = sorted({each.reach for each in found.values() if each.reach > cache.length})
        loaded: dict[Place, Any] = {}

        def is_found(place: Place, length: int) -> bool:
            return place in found and found[place].reach >= min(place[1] + cache.PAGE, length)

        def load(place: Place) -> bool:
            block = cache.block(*place)
            if self._folder.read(found[place].path, found[place].head, block.bytes):
                loaded[place] = block
            else:  # others may be damaged too, and only a file that is missing gets written again
                for unchecked in found.keys() - loaded.keys():
                    self._folder.remove(found.pop(unchecked).path)
            return place in loaded

        for length in reversed(reaches):
            needed = cache.blocks(length, cache.length)
            is_there = all(is_found(place, length) for place in reversed(needed))
            if is_there and all(place in loaded or load(place) for place in needed):
                cache.restore(length, [loaded[place] for place in needed])
                break
        return max(reaches, default=0)

    def save(self, cache: Cache, tokens: Sequence[int], scope: Hashable, seconds: float) -> None:
        """Writes what a cache holds of these first tokens, on another thread. `seconds` is how long
        they take to read."""
        if seconds <= LEAST_SECONDS or cache.reusable(len(tokens)) < len(tokens) or not tokens:
            return
        earlier, copy = self._writer, cache.fork(len(tokens))
        self.nbytes = copy.nbytes + (self.nbytes if earlier and earlier.is_alive() else 0)

        def write() -> None:
            if earlier:
                earlier.join()
            try:
                self._write(copy, np.array(tokens, np.int64), scope)
            except (OSError, MemoryError) as error:
                if not self._has_failed:
                    log.warning("Cannot keep prompts in %s: %s", self._folder.path, error)
                self._has_failed = True

        writer = threading.Thread(target=write, name="foretell-disk", daemon=False)
        with suppress(RuntimeError):  # Python is exiting
            writer.start()
            self._writer = writer

    def drop_oldest(self) -> None:
        """Frees its memory, by waiting until all is written."""
        if self._writer:
            self._writer.join()
        self.nbytes = 0

    def _hashes(self, tokens: Ids, scope: Hashable, page: int) -> list[str]:
        """Of all that precedes each page, and then of the whole."""
        pages = (tokens[at : at + page].tobytes() for at in range(0, len(tokens), page))
        return list(accumulate(pages, _hash, initial=_hash(self._identity, repr(scope).encode())))

    def _find(self, cache: Storable, tokens: Ids, scope: Hashable) -> dict[Place, _Found]:
        """For each block past the cache's own, the file that serves the most tokens."""
        following = defaultdict(list)
        for match in filter(None, map(_NAME.fullmatch, self._folder.names(self._path))):
            following[match[1]].append(match)
        found: dict[Place, _Found] = {}
        hashes = self._hashes(tokens, scope, cache.PAGE)
        for page in range(cache.length // cache.PAGE, len(hashes) - 1):
            for match in following[hashes[page]]:
                state, begin, count = map(int, match.groups()[1:4])
                path, start = self._path / match[0], page * cache.PAGE
                head = self._folder.read_head(path, 8 * count)
                if _hash(match[1], head) != match[5]:
                    self._folder.remove(path)
                    continue
                own = np.frombuffer(head, np.int64)
                reach = start + common_length(own, tokens[start : start + count])
                if reach > found.get((state, begin), [start])[0]:
                    found[state, begin] = _Found(reach, path, head)
        return found

    def _write(self, cache: Cache, tokens: Ids, scope: Hashable) -> None:
        assert isinstance(cache, Storable)
        hashes, now = self._hashes(tokens, scope, cache.PAGE), time.time_ns()
        used, missing = {}, []
        for state, begin in sorted(cache.blocks(len(tokens), 0), key=lambda place: place[1]):
            page = min(begin, len(tokens) - 1) // cache.PAGE
            own = tokens[page * cache.PAGE :][: cache.PAGE]
            path = self._path / f"{hashes[page]}-{state}-{begin}-{len(own)}-{hashes[page + 1]}"
            used[path] = (now - begin * 1000,) * 2  # so that a text loses its end before its start
            try:
                os.utime(path, ns=used[path])
            except FileNotFoundError:
                missing.append((path, own.tobytes(), state, begin))
        if not missing:
            return
        sizes = cache.block_bytes
        wanted = sum(file_size(len(head), sizes[state]) for _, head, state, _ in missing)
        room = self._folder.make_room(wanted, self._limit, used)
        for path, head, state, begin in missing:
            if (room := room - file_size(len(head), sizes[state])) < 0:
                return
            block = cache.block(state, begin)
            self._folder.write(path, head, block.bytes)
            with suppress(FileNotFoundError):
                os.utime(path, ns=used[path])


def _hash(earlier: str, more: bytes) -> str:
    return hashlib.sha256(earlier.encode() + more).hexdigest()[:32]
