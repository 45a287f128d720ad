"""The account that bounds what a useless drafter can cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from foretell.drafters.drafter import Prices

# In plain passes of the target.
_ALLOWANCE = 0.012  # each round, so that an idle drafter can be tried again
_OVERDRAFT = 1.25  # 2% of a 64-token answer
_MOST_SAVED = 200


class Throttle:
    """A drafter pays for its time out of the time that its accepted tokens have saved."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def available(self, prices: Prices) -> float:
        return self._seconds + _OVERDRAFT * prices.pass_seconds

    def earn(self, tokens: float, prices: Prices) -> None:
        """Call it each round, with the accepted tokens that were this drafter's doing."""
        passes = tokens + (_ALLOWANCE if self._seconds < 0 else 0)
        self._seconds = min(
            self._seconds + passes * prices.pass_seconds, _MOST_SAVED * prices.pass_seconds
        )

    @contextmanager
    def charged(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds -= time.perf_counter() - start
