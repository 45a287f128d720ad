"""A submitted request, as its caller sees it. Nothing here touches the running generation."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from foretell.core.results import Piece, Result
from foretell.engine.request import Request

if TYPE_CHECKING:
    from foretell.engine.scheduler import ModelQueue, Scheduler

Notify = Callable[["Job"], object]


@dataclass(eq=False)
class Job:
    """Its outbox gets each piece, or the error that ended it."""

    request: Request
    scheduler: "Scheduler"
    queue: "ModelQueue"
    arrival: int  # among the jobs of all models
    lead: int | None  # it pauses with this many pieces unread
    notify: Notify | None  # called on the scheduler's thread after each
    outbox: SimpleQueue[Piece | Exception] = field(default_factory=SimpleQueue)
    cancelled: bool = False
    starved: bool = False  # the system has refused it memory once

    @property
    def paused(self) -> bool:
        return self.lead is not None and self.outbox.qsize() >= self.lead

    def receive(self) -> Piece:
        """Wait for its next piece."""
        piece = self._next()
        if self.lead is not None:
            self.scheduler.wake()
        if isinstance(piece, Exception):
            raise piece
        return piece

    def _next(self) -> Piece | Exception:
        while True:
            with suppress(Empty):  # Windows lets no Ctrl-C into a wait
                return self.outbox.get(timeout=0.25)

    def pieces(self) -> Generator[Piece, None, None]:
        """Leaving before the last one cancels the job."""
        try:
            while not (piece := self.receive()).result:
                yield piece
        except BaseException:
            self.cancel()
            raise
        yield piece

    def result(self) -> Result:
        return next(piece.result for piece in self.pieces() if piece.result)

    def cancel(self) -> None:
        self.cancelled = True
        self.scheduler.wake(to_cancel=True)


def cancel(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.cancel()


class Listener:
    """Waits for jobs on an event loop. `submit` must start them with the callback it is given."""

    def __init__(self, submit: Callable[[Notify], list[Job]]) -> None:
        ready, loop = asyncio.Queue[Job](), asyncio.get_running_loop()
        self._ready = ready
        self._jobs = submit(lambda job: loop.call_soon_threadsafe(ready.put_nowait, job))

    def cancel(self) -> None:
        cancel(self._jobs)

    async def pieces(
        self, patience: float | None = None
    ) -> AsyncGenerator[tuple[int, Piece] | None, None]:
        """As they were made, each with its job's index; None after `patience` seconds of none."""
        running = len(self._jobs)
        while running:
            try:
                async with asyncio.timeout(patience):
                    job = await self._ready.get()
            except TimeoutError:
                yield None
                continue
            piece = job.receive()
            running -= piece.result is not None
            yield self._jobs.index(job), piece
