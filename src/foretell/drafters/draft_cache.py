"""A draft model's KV cache for one sequence, in the draft's own tokens."""

import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foretell.core import tuning
from foretell.core.budget import Budget
from foretell.core.disk_prefixes import DiskPrefixes
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Cache, Model, Step
from foretell.core.tree import Tree
from foretell.drafters.shortlist import Shortlist

Path = tuple[int, ...]  # tokens that follow the settled ones


@dataclass
class Window:
    """A cache that skips the tokens in `gap`. Its length includes them, for the prefix cache."""

    inner: Cache
    gap: range = range(0)

    @property
    def length(self) -> int:
        held = self.inner.length
        return held + len(self.gap) if held >= self.gap.start else held

    @property
    def nbytes(self) -> int:
        return self.inner.nbytes

    def reusable(self, length: int) -> int:
        held = self.inner.reusable(self._held(length))
        return held + len(self.gap) if held > self.gap.start else held

    def truncate(self, length: int) -> None:
        self.inner.truncate(self._held(length))

    def fork(self, length: int) -> "Window":
        gap = self.gap if length > self.gap.start else range(0)
        return Window(self.inner.fork(self._held(length)), gap)

    def _held(self, length: int) -> int:
        return min(length, self.gap.start) + max(0, length - self.gap.stop)


class DraftCache:
    """It may lag behind `settled`, the tokens that no guess can change, and catches up when needed.

    During a round it also holds a tree of paths that follow them.
    """

    def __init__(
        self,
        model: Model,
        prefixes: PrefixCache[Window],
        budget: Budget,
        settled: Sequence[int],
        scope: Hashable,
    ) -> None:
        self._model = model
        self._prefixes = prefixes
        self._budget = budget
        self._settled = list(settled)
        self._prompt_length = len(settled)
        self._window = prefixes.acquire(settled, scope)
        self._pending: dict[Path, int] = {}  # each path's place among the pending nodes
        self._shortlist: Shortlist | None = None  # of the tokens that it sees
        self._scope = scope
        self._disk: DiskPrefixes | None = None
        self._stored = 0  # the length at which it is written to disk
        self._seconds = 0.0  # of its prefill so far

    def use_disk(self, disk: DiskPrefixes, instructions: int) -> None:
        """Only the text before any gap is stored, since what follows depends on the gap."""
        prefilled = len(self._settled) - tuning.RIDING_ROWS
        self._disk, self._stored = disk, min(disk.allowed(instructions), prefilled)
        tokens = self._settled[: self._model.context // 2]
        if not self._window.gap and self.claim(0):
            disk.restore(self._window.inner, tokens, self._scope)

    @property
    def lag(self) -> int:
        """Settled tokens that have not been run."""
        return 0 if self._pending else self.span - self._window.inner.length

    @property
    def span(self) -> int:
        """Settled tokens that the draft sees, once it has caught up."""
        return len(self._settled) - len(self._window.gap)

    @property
    def nbytes(self) -> int:
        return self._window.nbytes

    def claim(self, rows: int) -> bool:
        """Whether there is memory to catch up, and for so many more rows of a tree."""
        length = self.span + len(self._pending) + rows
        return self._budget.claim(self._model, self._window.inner, length)

    def skip(self, count: int, most_kept: int) -> None:
        """Leave out the middle of the text, so that only `count` tokens are left to prefill. Up to
        `most_kept` of the first tokens stay, where they have been run."""
        inner, gap = self._window.inner, self._window.gap
        kept = inner.reusable(min(inner.length, gap.start if gap else most_kept, most_kept))
        inner.truncate(kept)
        head = max(kept, int(tuning.HEAD_SHARE * count))
        self._window.gap = range(head, max(head, len(self._settled) - (count - (head - kept))))
        self._shortlist = None

    def prefill(self, count: int) -> None:
        """Run and keep the next `count` settled tokens."""
        inner, gap, start = self._window.inner, self._window.gap, time.perf_counter()
        stored = min(self._stored, gap.start) if gap else self._stored
        first = min(count, stored - inner.length) if stored > inner.length else count
        self._model.forward([Step(inner, Tree.chain(self._lagging(first)), 0)])
        inner.keep(range(first))
        self._checkpoint()
        self._seconds += time.perf_counter() - start
        if self._disk and inner.length == stored:
            self._disk.save(inner, self._settled[:stored], self._scope, self._seconds)
        if first < count:
            self.prefill(count - first)

    def step(self, paths: Iterable[Path], *, short: bool) -> tuple[Step, list[Path]]:
        """The step that runs the lagging tokens and these paths, and each scored row's path. If
        `short`, it scores only a shortlist of the vocabulary."""
        chain = Tree.chain(self._lagging(self.lag))
        self._pending.setdefault((), len(chain) - 1)
        tokens, parents, scored = list(chain.tokens), list(chain.parents), []
        for path in paths:
            known = next(end for end in range(len(path), -1, -1) if path[:end] in self._pending)
            for end in range(known + 1, len(path) + 1):
                tokens.append(self._readable(path[end - 1]))
                parents.append(self._pending[path[: end - 1]])
                self._pending[path[:end]] = self._pending[()] + len(self._pending)
                scored.append(path[:end])
        tree, mask = Tree(tuple(tokens), tuple(parents)), self._mask(tokens) if short else None
        return Step(self._window.inner, tree, len(scored), mask), scored

    def settle(self, tokens: Sequence[int]) -> None:
        """End a round in which these tokens became settled. Those that were run are kept."""
        if self._pending:
            paths = (tuple(tokens[:end]) for end in range(1, len(tokens) + 1))
            run = [self._pending[path] for path in paths if path in self._pending]
            self._window.inner.keep([*range(self._pending[()] + 1), *run])
            self._pending = {}
            self._checkpoint()
        self._settled += tokens

    def release(self) -> None:
        self._budget.withdraw(self._window.inner)
        self._prefixes.release(self._settled, self._window)

    def _mask(self, running: Sequence[int]) -> NDArray[np.bool_]:
        if self._shortlist is None:
            gap = self._window.gap
            self._shortlist = Shortlist(self._model.vocab_size)
            self._shortlist.add(self._settled[: gap.start] + self._settled[gap.stop :])
        self._shortlist.add(running)
        return self._shortlist.mask

    def _checkpoint(self) -> None:
        """Saves one checkpoint, at the prompt's end, where a next turn is likeliest to resume."""
        if 0 < self._prompt_length <= self._window.length:
            self._window.inner.checkpoint()
            self._prompt_length = 0

    def _lagging(self, count: int) -> list[int]:
        begin, gap = self._window.inner.length, self._window.gap
        places = (at + len(gap) * (at >= gap.start) for at in range(begin, begin + count))
        return [self._readable(self._settled[at]) for at in places]

    def _readable(self, token: int) -> int:
        """Replaces an id that the draft lacks, since the target's vocabulary may be padded."""
        return token if token < self._model.vocab_size else 0
