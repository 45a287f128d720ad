"""Continuous batching: generations join and leave between rounds, which run on one thread.

Callers only wait on queues, so Ctrl-C or an abandoned stream can never leave a round half done.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from foretell.core.errors import ForetellError
from foretell.core.results import Piece
from foretell.engine.generation import Generation
from foretell.engine.round import Loop


@dataclass(eq=False)
class Job:
    """Its outbox gets each piece, or else the error that ended it."""

    generation: Generation
    lead: int | None = None  # it pauses with this many pieces unread
    notify: Callable[[], object] = lambda: None  # called on the engine's thread after each
    outbox: SimpleQueue[Piece | Exception] = field(default_factory=SimpleQueue)
    cancelled: bool = False

    @property
    def paused(self) -> bool:
        return self.lead is not None and self.outbox.qsize() >= self.lead


class Scheduler:
    def __init__(
        self, loop: Loop, max_batch: int, hand_over: Callable[[], None] = lambda: None
    ) -> None:
        """A caller's thread runs `hand_over` as it submits, and the engine's as it goes idle."""
        self.loop = loop
        self._hand_over = hand_over
        self._max_batch = max_batch
        self._jobs: list[Job] = []
        self._lock = threading.RLock()  # a stream that is collected cancels from anywhere
        self._running = False
        self._closed = False
        self._thread = ThreadPoolExecutor(1, "foretell")

    def __len__(self) -> int:
        """Jobs running or waiting."""
        return len(self._jobs)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._hand_over()
        with self._lock:
            if self._closed:
                raise ForetellError("this model has been closed")
            self._jobs += jobs
        self._wake()

    def receive(self, job: Job) -> Piece:
        """Wait for the job's next piece."""
        piece = job.outbox.get()
        self._wake()
        if isinstance(piece, Exception):
            raise piece
        return piece

    def cancel(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.cancelled = True
        with suppress(RuntimeError):  # the interpreter is exiting and takes no more work
            self._wake()

    def between_rounds(self, action: Callable[[], object]) -> None:
        """Run `action` on the engine's thread once that has nothing to do, and wait for it."""
        self._thread.submit(action).result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake()
        self._thread.shutdown()

    def _wake(self) -> None:
        with self._lock:
            if self._jobs and not self._running:
                self._thread.submit(self._drain)

    def _drain(self) -> None:
        while batch := self._next_batch():
            self._run(batch)
        if not self._jobs:
            self._hand_over()

    def _next_batch(self) -> list[Job]:
        with self._lock:
            for job in [job for job in self._jobs if job.cancelled or self._closed]:
                self._retire(job, ForetellError("generation was stopped before it finished"))
            batch = [job for job in self._jobs if not job.paused][: self._max_batch]
            self._running = bool(batch)
            return batch

    def _run(self, batch: Sequence[Job]) -> None:
        try:
            self.loop.run_round([job.generation for job in batch])
        except Exception as error:
            if len(batch) == 1:
                self._retire(batch[0], _for_user(error))
                return
            for job in batch:  # each goes on alone for a round, so only the culprit fails
                self.loop.release(job.generation)
                if not self._deliver(job):
                    self._run([job])
        else:
            for job in batch:
                self._deliver(job)

    def _deliver(self, job: Job) -> bool:
        """Whether the job is finished."""
        piece = job.generation.take_piece()
        if piece and piece.result:
            self._retire(job, piece)
            return True
        if piece:
            job.outbox.put(piece)
            job.notify()
        return False

    def _retire(self, job: Job, last: Piece | Exception) -> None:
        with self._lock:
            self._jobs.remove(job)
        self.loop.release(job.generation)
        job.outbox.put(last)
        job.notify()


def _for_user(error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return ForetellError("memory ran out while generating; try a shorter prompt or answer")
    return error
