"""Rows in, rows out, in order, with enough in flight to keep the batch full."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from foretell.api.options import Options
from foretell.api.runtime import Runtime
from foretell.core.errors import ForetellError, UnavailableError
from foretell.core.results import as_dict
from foretell.engine.scheduler import Job
from foretell.text.prompts import Framer, Row

_IN_FLIGHT = 64


def answer_rows(
    runtime: Runtime,
    rows: Iterable[Row],
    to_prompt: Framer,
    options: Options,
) -> Generator[dict[str, Any], None, None]:
    """A bad row gets an `error` in place of its result. A bad setting raises."""
    runtime.job([0], options)

    def start(row: Row) -> Job | ForetellError:
        try:
            if row.error:
                raise ForetellError(row.error)
            job = runtime.job(to_prompt(row.content), options)
        except ForetellError as error:
            return error
        runtime.scheduler.submit([job])
        return job

    def finish(row: Row, job: Job | ForetellError) -> dict[str, Any]:
        head = {"line": row.line, "id": row.id}
        try:
            if isinstance(job, ForetellError):
                raise job
            return head | as_dict(runtime.result(job))
        except UnavailableError as error:
            return head | {"error": str(error), "retry": True}
        except ForetellError as error:
            return head | {"error": str(error)}

    waiting = deque[tuple[Row, Job | ForetellError]]()
    try:
        for row in rows:
            waiting.append((row, start(row)))
            if len(waiting) == _IN_FLIGHT:
                yield finish(*waiting[0])
                waiting.popleft()
        for row, job in waiting:
            yield finish(row, job)
    finally:
        runtime.scheduler.cancel([job for _, job in waiting if isinstance(job, Job)])
