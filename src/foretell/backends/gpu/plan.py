"""The one buffer that changes from pass to pass. shaders/plan.wgsl reads it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.backends.gpu.cache import GpuCache, Node, State
from foretell.backends.gpu.pools import Slot
from foretell.backends.gpu.sizes import MOST_ROWS, NONE, THREADS, TILE
from foretell.core.protocols import Step
from foretell.core.sampling import Floats

# Spans that attention's first dispatch may take, over all the rows. With more, the second has
# enough workgroups to take them itself.
MOST_SPANS = 1024


class Plan:
    """Of one submission. Making it takes slots, and changes no cache until `finish`."""

    def __init__(self, steps: Sequence[Step], rotations: Floats) -> None:
        """`rotations` has a column for each of a row's angles: its frequency, scale and kind."""
        count = sum(len(step.tree) for step in steps)
        self._words: list[NDArray[np.uint32]] = []
        self._size = 0
        self._nodes: list[tuple[GpuCache, list[Node]]] = []
        self._folds: dict[State, State] = {}
        self._walks: list[tuple[int, int, int, int]] = []

        ends = accumulate(len(step.tree) for step in steps)
        scored = [r for s, end in zip(steps, ends, strict=True) for r in range(end - s.scored, end)]
        self._add(scored)
        rows: list[tuple[int, ...]] = []
        for step in steps:
            rows += self._rows(step, len(rows), MOST_SPANS // count)
        table = np.zeros((MOST_ROWS, 9), np.uint32)
        table[:count, :8] = rows
        angles = _angles(table[:count, 1], rotations)
        table[:count, 8] = self._add(angles.view(np.uint32)) + angles.shape[1] * np.arange(count)
        spans = max(row[7] for row in rows)
        header = np.array([count, len(scored), spans, self._add(self._walks)], np.uint32)

        self.data = np.concatenate([header, table.ravel(), *self._words])
        self.counts = {  # of workgroups
            "one": 1,
            "rows": count,
            "tiles": -(-count // TILE),
            "scored": len(scored),
            "scored tiles": -(-len(scored) // TILE),
            "spans": 1 + spans,
            "walks": len(self._walks),
        }

    def finish(self) -> None:
        """Leaves the nodes pending in their caches."""
        for cache, nodes in self._nodes:
            cache.pending = nodes
        for state, folded in self._folds.items():
            state.slot, state.window, state.log = folded.slot, folded.window, ()

    def _add(self, words: Any) -> int:
        """Returns where they begin."""
        self._words.append(np.asarray(words, np.uint32).ravel())
        self._size += len(self._words[-1])
        return self._size - len(self._words[-1])

    def _rows(self, step: Step, first: int, most_spans: int) -> Sequence[Any]:
        cache = step.cache
        assert isinstance(cache, GpuCache)
        nodes, old = cache.nodes_for(step.tree.parents), len(cache.pending)
        self._nodes.append((cache, nodes))
        if nodes[-1].record:
            self._add_walks(cache, nodes, first)
        table = self._add(cache.slots)
        self._add([node.slot.index for node in nodes])
        at = self._add([slot for node in nodes[old:] for slot in node.branch])
        rows, ready = [], min(cache.length // THREADS, most_spans)
        for token, node in zip(step.tree.tokens, nodes[old:], strict=True):
            _, slot, record, trunk, branch = node
            position = trunk + len(branch) - 1
            rows.append((token, position, slot.index, _index(record), trunk, table, at, ready))
            at += len(branch)
        return rows

    def _add_walks(self, cache: GpuCache, nodes: Sequence[Node], first: int) -> None:
        """One to each new leaf, and one that folds the state's log. Of the walks that pass through
        a new node, one gives its row's output."""
        state, old = cache.state, len(cache.pending)
        if state.log and state not in self._folds:
            (slot,) = cache.pools.states.take(1)
            self._folds[state] = State(slot, (*state.window, *state.log)[-cache.pools.window :])
            self._add_walk(cache, slot, [], [])
        rows = {node: first + node - old for node in range(old, len(nodes))}
        while rows:
            path = [max(rows)]
            while (parent := nodes[path[-1]].parent) >= 0:
                path.append(parent)
            path.reverse()
            records = [nodes[node].record for node in path]
            self._add_walk(cache, None, records, [rows.pop(node, NONE) for node in path])

    def _add_walk(
        self, cache: GpuCache, end: Slot | None, records: Sequence[Slot | None], rows: Sequence[int]
    ) -> None:
        state = cache.state
        self._add([NONE] * cache.pools.window + [*map(_index, state.window)])
        steps = self._add([*map(_index, (*state.log, *records)), *[NONE] * len(state.log), *rows])
        self._walks.append((_index(state.slot), _index(end), len(state.log) + len(rows), steps))


def _index(slot: Slot | None) -> int:
    return slot.index if slot else NONE


def _angles(positions: NDArray[np.uint32], rotations: Floats) -> Floats:
    """[row, angle]. The product is in float32, as models were trained."""
    frequencies, scales, is_sine = rotations
    radians = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    return np.array(np.cos(radians - is_sine * np.float64(np.pi / 2)) * scales, np.float32)
