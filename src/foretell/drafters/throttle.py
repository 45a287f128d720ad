"""The account that bounds what a useless drafter can cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from foretell.drafters.drafter import Prices
from foretell.drafters.proposal import Proposal

# In plain passes of the target.
_ALLOWANCE = 0.012  # each round, so that an idle drafter can be tried again
_OVERDRAFT = 1.25  # 2% of a 64-token answer
_MOST_SAVED = 200
_STALL = 2.0  # a debt so far past the overdraft was not planned


class Throttle:
    """A drafter pays for its time out of the time that its accepted tokens have saved."""

    def __init__(self, *sources: str) -> None:
        self._sources = sources
        self._seconds = 0.0
        self._most_debt = _STALL

    def available(self, prices: Prices) -> float:
        return self._seconds + _OVERDRAFT * prices.pass_seconds

    def settle(self, proposal: Proposal, prices: Prices) -> None:
        """Call it each round. A verified node costs its row, and an accepted one saves a pass."""
        own = [n for n in proposal.nodes[1:] if n.row is not None and n.source in self._sources]
        passes = self._forgiven(self._seconds / prices.pass_seconds)
        passes += _ALLOWANCE if passes < 0 else 0
        passes += sum(any(map(node.voted_by, self._sources)) for node in proposal.reached)
        # Rows never take it past the overdraft. Dear rows mean that a chance or a cost was
        # misjudged, which is corrected by now, and a good drafter must not be locked out for that.
        rows = len(own) * proposal.row_seconds / prices.pass_seconds
        passes -= min(rows, max(0.0, passes + _OVERDRAFT))
        self._seconds = min(passes, _MOST_SAVED) * prices.pass_seconds

    @contextmanager
    def charged(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds -= time.perf_counter() - start

    def _forgiven(self, passes: float) -> float:
        """A sudden debt is put down to the machine, but less readily each time that it recurs."""
        if passes < -self._most_debt:
            self._most_debt *= 4
            return 0.0
        if passes > self._most_debt:
            self._most_debt = _STALL
        return passes
