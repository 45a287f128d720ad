"""What each drafter has shown on one loaded model. A new one is trusted."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.drafters.calibration import Source
from foretell.drafters.proposal import Proposal


class Record:
    def __init__(self, costs: CostModel) -> None:
        # A row for each of its latest best guesses: the chance that it gave, and 1 if it was right.
        self._guesses = np.array(tuning.TRUSTED_GUESSES)
        self.costs = costs  # of its passes, if it has a model
        self.rounds = deque([0.0], 5)  # the seconds that it took in its last rounds, but for passes
        self.spare = 0.0  # seconds with which to try again

    def worths(self, chances: Sequence[float], floor: float) -> list[float]:
        """The tokens that guesses below nodes of these chances should gain, less their rows."""
        claimed, right = self._guesses.T[:, None] * np.array(chances)[:, None]
        worths: list[float] = ((right - floor) * (claimed > floor)).mean(1).tolist()
        return worths

    def learn(self, proposal: Proposal, sources: tuple[Source, ...]) -> None:
        if guesses := [*proposal.best_guesses(sources)]:
            self._guesses = np.concatenate([self._guesses, guesses])[-tuning.MEMORY_GUESSES :]

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.rounds[-1] += time.perf_counter() - start


class BlockRecord(Record):
    """A block's length is chosen before any of its guesses is known, so each slot has a record."""

    def __init__(self, costs: CostModel, slots: int) -> None:
        super().__init__(costs)
        self.slots = self._most = slots  # of the latest block, and of any
        chances = tuning.TRUSTED_SLOT ** np.arange(1, slots + 1)
        trusted = (slots, np.column_stack([np.arange(slots), chances, chances]))
        # For each of its latest blocks: its slots, and a row for each node that was verified, with
        # the node's slot, its chance, and 1 if it was accepted.
        self._blocks = deque([trusted] * tuning.TRUSTED_BLOCKS, tuning.MEMORY_BLOCKS)

    def slot_worths(self, floor: float) -> list[float]:
        """The tokens that each slot should gain, less their rows."""
        lengths, nodes = zip(*self._blocks, strict=True)
        slots, chances, accepted = np.concatenate(nodes).T
        gains = np.bincount(slots.astype(int), (accepted - floor) * (chances > floor), self._most)
        runs = (np.array(lengths)[:, None] > np.arange(self._most)).sum(0)
        worths: list[float] = (gains / np.maximum(runs, 1)).tolist()
        return worths

    def learn(self, proposal: Proposal, sources: tuple[Source, ...]) -> None:
        if (sources, proposal.root) in proposal.asked:
            nodes = [
                (min(len(node.path), self.slots) - 1, node.chance, node in proposal.reached)
                for node in proposal.rows
                if sources[0] in node.votes
            ]
            self._blocks.append((self.slots, np.array(nodes, np.float64).reshape(-1, 3)))
