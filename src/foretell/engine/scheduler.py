"""The scheduler. Generations join and leave the batch between rounds, which run on one thread.

Callers only wait on queues, so Ctrl-C or an abandoned stream can never leave a round half done.
Submitting and cancelling wait for nothing, so an event loop or the collector may do either.
"""

import atexit
import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue

from foretell.core.errors import UnavailableError, cause_of
from foretell.core.results import Piece
from foretell.engine.generation import Generation
from foretell.engine.round import Loop

log = logging.getLogger("foretell")


@dataclass(eq=False)
class Job:
    """A generation in the scheduler. Its outbox gets each piece, or the error that ended it."""

    generation: Generation
    lead: int | None = None  # it pauses with this many pieces unread
    notify: Callable[[], object] = lambda: None  # called on the engine's thread after each
    outbox: SimpleQueue[Piece | Exception] = field(default_factory=SimpleQueue)
    cancelled: bool = False
    starved: bool = False  # the system has refused it memory once

    @property
    def paused(self) -> bool:
        return self.lead is not None and self.outbox.qsize() >= self.lead


class Scheduler:
    def __init__(
        self, loop: Loop, max_batch: int, hand_over: Callable[[], None] = lambda: None
    ) -> None:
        """A caller's thread runs `hand_over` as it submits, and the engine's as it goes idle."""
        self.loop = loop
        self.stopped: str | None = None  # why it takes no more work
        self._hand_over = hand_over
        self._max_batch = max_batch
        self._jobs: list[Job] = []
        self._has_cancelled = False  # so that a round need not look through all that wait
        self._forking = threading.Lock()  # for a forked child's first requests
        self._start()
        _SCHEDULERS.add(self)

    def __len__(self) -> int:
        """Jobs running or waiting."""
        return len(self._jobs)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._hand_over()
        if not self._thread.is_alive():
            self._start_after_fork()
        self._check_running()
        self._jobs.extend(jobs)
        # Whoever stops it says so first and then ends all the jobs, so either that or this check
        # sees the new ones.
        self._check_running()
        self._wake()

    def receive(self, job: Job) -> Piece:
        """Wait for the job's next piece."""
        piece = job.outbox.get()
        if job.lead is not None:
            self._wake()
        if isinstance(piece, Exception):
            raise piece
        return piece

    def cancel(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.cancelled = True
        self._has_cancelled = True
        self._wake()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Waits until there is no round to run, and runs none meanwhile."""
        with self._engine:
            yield

    def close(self) -> None:
        self.stopped = self.stopped or "this model has been closed"
        self._wake()
        self._wakeups.put(None)
        self._thread.join()

    def _check_running(self) -> None:
        if self.stopped:
            raise UnavailableError(self.stopped)

    def _start(self) -> None:
        """The thread holds the scheduler only while it works, so that one can be collected."""
        self._engine = threading.Lock()  # held while there are rounds to run
        self._wakeups = SimpleQueue[Scheduler | None]()
        self._thread = threading.Thread(
            target=Scheduler._serve, args=(self._wakeups,), name="foretell", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._wakeups.put, None)

    def _start_after_fork(self) -> None:
        """A child has none of its parent's threads, so a round that was running never ends."""
        with self._forking:
            if self.stopped or self._thread.is_alive():
                return
            if self._jobs:
                self.stopped = "this process was forked while the model was generating"
            else:
                self._start()

    def _wake(self) -> None:
        if self._wakeups.empty() and self._thread.is_alive():
            self._wakeups.put(self)

    @staticmethod
    def _serve(wakeups: "SimpleQueue[Scheduler | None]") -> None:
        while (scheduler := wakeups.get()) is not None:
            try:
                scheduler._drain()
            except BaseException as error:
                scheduler._die(error)
                return
            del scheduler

    def _drain(self) -> None:
        with self._engine:
            while batch := self._next_batch():
                self._run(batch)
            if not self._jobs:
                self._hand_over()

    def _die(self, error: BaseException) -> None:
        self.stopped = f"the engine has failed: {cause_of(error)}"
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            self._post(job, UnavailableError(self.stopped))
        log.error("The engine has failed", exc_info=error)

    def _next_batch(self) -> list[Job]:
        if self._has_cancelled or self.stopped:
            self._has_cancelled = False
            for job in [job for job in self._jobs if job.cancelled or self.stopped]:
                self._retire(job, UnavailableError("generation was stopped before it finished"))
        return list(islice((job for job in self._jobs if not job.paused), self._max_batch))

    def _run(self, batch: Sequence[Job]) -> None:
        try:
            self.loop.run_round([job.generation for job in batch])
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the round's caches
            failure = error
        else:
            for job in batch:
                self._deliver(job)
            return
        first = batch[0]
        if isinstance(failure, MemoryError) and not first.starved:
            first.starved = True
            self.loop.caches.make_way(first.generation)
        elif len(batch) == 1:
            self._retire(first, failure)
        else:
            for job in batch:  # each goes on alone for a round, so only the culprit fails
                self._run([job])

    def _deliver(self, job: Job) -> None:
        try:
            news = job.generation.error or job.generation.take_piece()
        except Exception as error:
            news = error
        if isinstance(news, Exception) or (news and news.result):
            self._retire(job, news)
        elif news:
            self._post(job, news)

    def _retire(self, job: Job, last: Piece | Exception) -> None:
        try:
            self.loop.caches.release(job.generation)
        except Exception as error:
            last = error
        if isinstance(last, Exception):
            traceback.clear_frames(last.__traceback__)
        if isinstance(last, MemoryError):
            last = UnavailableError("memory ran out while generating")
        self._jobs.remove(job)
        self._post(job, last)

    def _post(self, job: Job, news: Piece | Exception) -> None:
        job.outbox.put(news)
        try:
            job.notify()
        except Exception:  # nobody is listening any more
            self.cancel([job])


_SCHEDULERS = weakref.WeakSet[Scheduler]()


@atexit.register
def _close_all() -> None:
    """This runs once the program's own threads have ended. A round must not outlive Python."""
    for scheduler in list(_SCHEDULERS):
        scheduler.close()
