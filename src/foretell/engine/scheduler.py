"""The scheduler. One thread gives each model's batch a round in turn, and jobs join and leave
between rounds.

Callers only wait on queues, so Ctrl-C or an abandoned stream can never leave a round half done.
Submitting and cancelling wait for nothing, so an event loop or the collector may do either.
"""

import atexit
import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from queue import SimpleQueue

from foretell.core.errors import UnavailableError, cause_of
from foretell.core.results import Piece
from foretell.engine.caches import Residents
from foretell.engine.generation import Generation
from foretell.engine.job import Job, Notify
from foretell.engine.request import Request
from foretell.engine.round import Loop
from foretell.text.tokenizer import Tokenizer

log = logging.getLogger("foretell")

_CLOSED = "this model has been closed"


@dataclass(eq=False)
class ModelQueue:
    """One model's jobs, running and waiting, oldest first."""

    loop: Loop
    tokenizer: Tokenizer
    vocab_size: int
    jobs: list[Job] = field(default_factory=list)
    closed: bool = False


class Scheduler:
    def __init__(self, max_batch: int, hand_over: Callable[[], None] = lambda: None) -> None:
        """A caller's thread runs `hand_over` as it submits, and the engine's as it goes idle."""
        self.queues: list[ModelQueue] = []
        self.stopped: str | None = None  # why it takes no more work
        self._hand_over = hand_over
        self._max_batch = max_batch
        self._arrivals = count()
        self._generations: dict[Job, Generation] = {}  # of the jobs that have begun
        self._residents = Residents()
        self._has_cancelled = False  # so that a round need not look through all that wait
        self._forking = threading.Lock()  # for a forked child's first requests
        self._start()
        _SCHEDULERS.add(self)

    def __len__(self) -> int:
        """Jobs running or waiting."""
        return sum(len(queue.jobs) for queue in list(self.queues))

    def add(self, queue: ModelQueue) -> None:
        queue.loop.caches.residents = self._residents
        self.queues.append(queue)

    def remove(self, queue: ModelQueue) -> None:
        """Ends its jobs, after the round that is running."""
        queue.closed = True
        self.wake(to_cancel=True)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            with self.between_rounds():
                self._retire_cancelled()
        elif not queue.jobs and queue in self.queues:
            self.queues.remove(queue)

    def submit(
        self,
        queue: ModelQueue,
        requests: Iterable[Request],
        lead: int | None = None,
        notify: Notify | None = None,
    ) -> list[Job]:
        jobs = [Job(each, self, queue, next(self._arrivals), lead, notify) for each in requests]
        self._hand_over()
        if not self._thread.is_alive():
            self._start_after_fork()
        self._check_running(queue)
        queue.jobs.extend(jobs)
        # Whoever stops it says so first and then ends all the jobs, so either that or this check
        # sees the new ones.
        self._check_running(queue)
        self.wake()
        return jobs

    def wake(self, *, to_cancel: bool = False) -> None:
        if to_cancel:
            self._has_cancelled = True
        if self._wakeups.empty() and self._thread.is_alive():
            self._wakeups.put(self)

    @contextmanager
    def between_rounds(self) -> Iterator[None]:
        """Waits for the round that is running, and runs none meanwhile."""
        with self._next, self._turn:
            yield

    def close(self) -> None:
        self.stopped = self.stopped or _CLOSED
        self.wake()
        self._wakeups.put(None)
        self._thread.join()

    def _check_running(self, queue: ModelQueue) -> None:
        if self.stopped or queue.closed:
            raise UnavailableError(self.stopped or _CLOSED)

    def _start(self) -> None:
        """The thread holds the scheduler only while it works, so that one can be collected."""
        # Whoever waits for a turn holds `_next`, or the thread would take every turn itself.
        self._next, self._turn = threading.Lock(), threading.Lock()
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
            if len(self):
                self.stopped = "this process was forked while the model was generating"
            else:
                self._start()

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
        busy = True
        while busy:
            with self._next:
                pass
            with self._turn:
                busy = self._take_turn()
        if not len(self):
            self._hand_over()

    def _die(self, error: BaseException) -> None:
        self.stopped = f"the engine has failed: {cause_of(error)}"
        for queue in list(self.queues):
            jobs, queue.jobs = queue.jobs, []
            for job in jobs:
                self._post(job, UnavailableError(self.stopped))
        log.error("The engine has failed", exc_info=error)

    def _take_turn(self) -> bool:
        """A round for each model that has work, beginning with that of the oldest job."""
        if self._has_cancelled or self.stopped:
            self._retire_cancelled()
        ready: list[Job] = []
        for queue in list(self.queues):
            ready += islice((job for job in queue.jobs if not job.paused), self._max_batch)
        jobs = sorted(filter(self._begin, ready), key=lambda job: job.arrival)
        self._residents.running = [self._generations[job] for job in jobs]
        for queue in dict.fromkeys(job.queue for job in jobs):
            self._run(queue.loop, [job for job in jobs if job.queue is queue])
        self._residents.running = ()
        return bool(ready)

    def _retire_cancelled(self) -> None:
        self._has_cancelled = False
        for queue in list(self.queues):
            is_over = self.stopped or queue.closed
            for job in [job for job in queue.jobs if job.cancelled or is_over]:
                self._retire(job, UnavailableError("generation was stopped before it finished"))
            if is_over:
                self.queues.remove(queue)

    def _begin(self, job: Job) -> bool:
        if job not in self._generations:
            try:
                self._generations[job] = Generation(
                    job.request, job.queue.tokenizer, job.queue.vocab_size
                )
            except Exception as error:
                self._retire(job, error)
        return job in self._generations

    def _run(self, loop: Loop, batch: Sequence[Job]) -> None:
        try:
            loop.run_round([self._generations[job] for job in batch])
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the round's caches
            failure = error
        else:
            for job in batch:
                self._deliver(job, self._generations[job])
            return
        first = batch[0]
        if isinstance(failure, MemoryError) and not first.starved:
            first.starved = True
            loop.caches.make_way(self._generations[first])
        elif len(batch) == 1:
            self._retire(first, failure)
        else:
            for job in batch:  # each goes on alone for a round, so only the culprit fails
                self._run(loop, [job])

    def _deliver(self, job: Job, generation: Generation) -> None:
        try:
            news = generation.error or generation.take_piece()
        except Exception as error:
            news = error
        if isinstance(news, Exception) or (news and news.result):
            self._retire(job, news)
        elif news:
            self._post(job, news)

    def _retire(self, job: Job, last: Piece | Exception) -> None:
        try:
            if generation := self._generations.pop(job, None):
                job.queue.loop.caches.release(generation)
        except Exception as error:
            last = error
        if isinstance(last, Exception):
            traceback.clear_frames(last.__traceback__)
        if isinstance(last, MemoryError):
            last = UnavailableError("memory ran out while generating")
        job.queue.jobs.remove(job)
        self._post(job, last)

    def _post(self, job: Job, news: Piece | Exception) -> None:
        job.outbox.put(news)
        try:
            if job.notify:
                job.notify(job)
        except Exception:  # nobody is listening any more
            job.cancel()


_SCHEDULERS = weakref.WeakSet[Scheduler]()


@atexit.register
def _close_all() -> None:
    """This runs once the program's own threads have ended. A round must not outlive Python."""
    for scheduler in list(_SCHEDULERS):
        scheduler.close()
