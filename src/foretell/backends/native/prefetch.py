"""How far ahead to ask for weights. Processors differ, so a short trial on the machine decides.

The choice changes speed, and never a result.
"""

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from foretell.architectures.description import Linear
from foretell.backends.native import _core


class Prefetch(NamedTuple):
    distance: int  # in bytes; each further stream needs one more page of 4,096
    streams: int
    into_l1: bool  # or else into L2


CHOICES = (
    Prefetch(1024, 1, True),
    Prefetch(6144, 2, True),
    Prefetch(14336, 4, True),
    Prefetch(8192, 1, False),
    Prefetch(8192, 2, False),
    Prefetch(16384, 4, False),
)
_LEAST_BYTES = 256 << 20  # fewer would be read from the processor's cache
_ROWS = (1, 4)  # plain decoding, and a small tree whose arithmetic should hide behind the reading
_TURNS = 16  # for each choice. They are short, so that the machine's drift falls on all alike
_TURN_BYTES = 32 << 20
_KEPT_SECONDS = 30 * 24 * 3600  # so that a trial on a busy machine does not count for ever

Matrices = Mapping[Linear, _core.Matrix]


def tune(processor: _core.Processor, matrices: Matrices) -> None:
    """Sets the processor's prefetch: as remembered, or by a trial if the model is large enough."""
    if not processor.is_tunable:
        return
    name = f"{platform.node()}-{processor.instruction_set}-{processor.threads}"
    file = platformdirs.user_cache_path("foretell") / "prefetch" / name
    choice = _remembered(file)
    sample = {part: each for part, each in matrices.items() if each.nbytes <= _TURN_BYTES * 2}
    if not choice and sum(each.nbytes for each in sample.values()) >= _LEAST_BYTES:
        choice = _fastest(processor, sample)
        with suppress(OSError):  # then the next start holds its own trial
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(repr(choice), "ascii")
    if choice:
        processor.set_prefetch(*choice)


def _remembered(file: Path) -> Prefetch | None:
    with suppress(OSError):
        if time.time() - file.stat().st_mtime < _KEPT_SECONDS:
            return {repr(each).encode(): each for each in CHOICES}.get(file.read_bytes())
    return None


def _fastest(processor: _core.Processor, matrices: Matrices) -> Prefetch:
    """Each turn reads the next matrices, which have left the caches since they were last read."""
    following = cycle(matrices.items())
    times = defaultdict[tuple[Prefetch, int], list[float]](list)
    for turn, choice in product(range(_TURNS), CHOICES):
        processor.set_prefetch(*choice)
        rows = _ROWS[turn % len(_ROWS)]
        times[choice, rows].append(_seconds_a_byte(processor, following, rows))
    return min(CHOICES, key=lambda each: sum(statistics.median(times[each, n]) for n in _ROWS))


def _seconds_a_byte(
    processor: _core.Processor, matrices: Iterator[tuple[Linear, _core.Matrix]], rows: int
) -> float:
    seconds, read = 0.0, 0
    while read < _TURN_BYTES:
        part, matrix = next(matrices)
        projection = _core.Projection([_core.Linear(matrix, [], None)])
        inputs, start = np.ones((rows, part.inputs), np.float32), time.perf_counter()
        projection.apply(processor, inputs)
        seconds, read = seconds + time.perf_counter() - start, read + matrix.nbytes
    return seconds / read
