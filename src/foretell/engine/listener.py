"""Waiting for jobs on an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from foretell.core.results import Piece
from foretell.engine.scheduler import Job, Scheduler


class Listener:
    """Submits the jobs. Each may run `lead` rounds ahead of its reader."""

    def __init__(self, scheduler: Scheduler, jobs: Sequence[Job], lead: int) -> None:
        self._scheduler = scheduler
        self._jobs = jobs
        self._ready = ready = asyncio.Event()
        loop = asyncio.get_running_loop()
        for job in jobs:
            job.lead, job.notify = lead, lambda: loop.call_soon_threadsafe(ready.set)
        scheduler.submit(jobs)

    def cancel(self) -> None:
        self._scheduler.cancel(self._jobs)

    async def pieces(
        self, patience: float | None = None
    ) -> AsyncGenerator[tuple[int, Piece] | None, None]:
        """Each with its job's index, and None after every `patience` seconds without one."""
        running = len(self._jobs)
        while running:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._ready.wait()
            if not self._ready.is_set():
                yield None
            self._ready.clear()
            for index, job in enumerate(self._jobs):
                for _ in range(job.outbox.qsize()):
                    piece = self._scheduler.receive(job)
                    running -= piece.result is not None
                    yield index, piece
