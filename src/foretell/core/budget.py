"""One memory budget for the keys and values of every target and draft, and their prefixes."""

import sys
from typing import Protocol

from foretell.core.errors import UnavailableError
from foretell.core.protocols import Cache, Model

DEFAULT_SHARE = 0.8  # of the memory that is free once the models are loaded
_HEADROOM = 128 << 20  # bytes of the device's memory that are left for passes and for Python


class Prefixes(Protocol):
    """Caches that no running sequence needs."""

    @property
    def nbytes(self) -> int: ...

    def drop_oldest(self) -> None: ...


class Budget:
    """Memory is claimed before a cache grows, and claims last for one round.

    The device's own free memory bounds it too, since other programs may have taken some.
    """

    def __init__(self, limit: int = sys.maxsize) -> None:
        self.limit = limit
        self.ceiling = sys.maxsize  # what the weights leave, where they share a budget with it
        self.idle_models: Prefixes | None = None  # they go once no prefix is left
        self._models: dict[Prefixes, Model] = {}  # other threads add to it
        self._claims: dict[int, tuple[Cache, int]] = {}  # by the cache's id, with its length
        self._free = ("", 0, 0)  # the last reading: of which device, at what use, and the bytes

    @property
    def used(self) -> int:
        """A model that both drafts and answers counts once."""
        models = {id(model): model for model in list(self._models.values())}
        return sum(model.cache_bytes for model in models.values())

    def add(self, model: Model, prefixes: Prefixes) -> None:
        self._models[prefixes] = model

    def remove(self, prefixes: Prefixes) -> None:
        self._models.pop(prefixes, None)

    def claim(self, model: Model, cache: Cache, length: int) -> bool:
        """Room for `length` tokens, made by dropping cached prefixes if that can be enough."""
        while 0 < (shortfall := self.shortfall(model, cache, length)) <= self.prefix_bytes:
            self.drop_prefix()
        if shortfall <= 0:
            self._claims[id(cache)] = (cache, length)
        return shortfall <= 0

    def shortfall(self, model: Model, cache: Cache, length: int) -> int:
        """The bytes that a claim lacks, if that is positive."""
        if not (needed := cache.growth(length)):
            return 0
        needed += sum(each.growth(n) for each, n in self._claims.values() if each is not cache)
        used = self.used
        # Reading the device takes a tenth of a millisecond, too long to do for every claim.
        if self._free[:2] != (model.device, used) or needed > self._free[2]:
            self._free = (model.device, used, model.free_memory() - _HEADROOM)
        return needed - min(self.limit - used, self.ceiling - used, self._free[2])

    def withdraw(self, cache: Cache) -> None:
        self._claims.pop(id(cache), None)

    def end_round(self) -> None:
        self._claims.clear()

    @property
    def prefix_bytes(self) -> int:
        idle = self.idle_models.nbytes if self.idle_models else 0
        return idle + sum(prefixes.nbytes for prefixes in list(self._models))

    def drop_prefix(self) -> None:
        """Evicts the oldest prefix of the model that has the most bytes of them."""
        largest = max(list(self._models), key=lambda each: each.nbytes)
        if owner := largest if largest.nbytes else self.idle_models:
            owner.drop_oldest()

    def shrink(self) -> None:
        """Drops prefixes until the rest is under the ceiling, if they are enough."""
        while self.used > self.ceiling and any(each.nbytes for each in list(self._models)):
            self.drop_prefix()

    def refusal(self, model: Model, length: int) -> UnavailableError:
        """The error for a sequence that does not fit even alone."""
        needed = model.new_cache().growth(length)
        room = f"cache_memory is {_megabytes(self.limit)}"
        if needed <= self.limit:
            free = self.used + model.free_memory() - _HEADROOM
            room = f"only {_megabytes(max(0, min(self.limit, self.ceiling, free)))} is free"
        return UnavailableError(
            f"memory ran out: {length} tokens need {_megabytes(needed)} for their keys and values, "
            f"and {room}"
        )


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count} bytes"
