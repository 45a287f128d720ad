"""Rows in, rows out, in order, with enough in flight to keep the batch full."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic import ValidationError

from foretell.batch import openai
from foretell.batch.layouts import kept_name
from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.engine.job import Job
from foretell.prompts.rows import Row, ToPrompt
from foretell.runtime.loaded import LoadedModel
from foretell.server.errors import Failure
from foretell.settings.options import Options, for_any_prompt, merged

_IN_FLIGHT = 64
_Wait = Callable[[Sequence[Job]], dict[str, Any]]


class _Started(NamedTuple):
    jobs: Sequence[Job]
    wait: _Wait

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancel()


def _first_result(jobs: Sequence[Job]) -> dict[str, Any]:
    return as_dict(jobs[0].result())


@dataclass(frozen=True)
class Answerer:
    model: LoadedModel
    to_prompt: ToPrompt
    options: Options  # a row's own settings come before these
    system: str | None = None
    as_openai: bool = True  # answer the rows of an OpenAI batch file in that API's shape

    def answers(self, rows: Iterable[Row]) -> Generator[dict[str, Any], None, None]:
        """A bad row gets an `error` in place of its result. A bad setting raises."""
        self.model.request([0], for_any_prompt(self.options))
        waiting = deque[tuple[Row, _Started]]()
        try:
            for row in rows:
                waiting.append((row, self._start(row)))
                if len(waiting) == _IN_FLIGHT:
                    yield self._finish(*waiting[0])
                    waiting.popleft()
            for row, started in waiting:
                yield self._finish(row, started)
        finally:
            for _, started in waiting:
                started.cancel()

    def _start(self, row: Row) -> _Started:
        try:
            options = merged(self.options, row.settings)
            if row.request:
                reply = openai.read_request(self.model, row.request, options, self.system)
                if len(reply.requests) > 1 and not self.as_openai:
                    raise ForetellError(
                        f"it asks for {len(reply.requests)} answers, and a row of a .csv holds "
                        "one; write JSON Lines"
                    )
                requests = reply.requests
                wait: _Wait = partial(openai.wait_for, reply, whole=self.as_openai)
            elif row.error:
                raise ForetellError(row.error)
            else:
                requests = [self.model.request(self.to_prompt(row.content), options)]
                wait = _first_result
        except (ForetellError, ValidationError) as error:
            failed = self._failed(row, error)
            return _Started((), lambda _: failed)
        return _Started(self.model.submit(requests), wait)

    def _finish(self, row: Row, started: _Started) -> dict[str, Any]:
        needs_id = row.id is None and row.request and self.as_openai
        own_id = f"batch_req_{row.line}" if needs_id else row.id
        head = {"line": row.line, "id": own_id} | {kept_name(k): v for k, v in row.kept.items()}
        try:
            return head | started.wait(started.jobs)
        except ForetellError as error:
            started.cancel()
            return head | self._failed(row, error)

    def _failed(self, row: Row, error: Exception) -> dict[str, Any]:
        failure = Failure.of(error)
        fields = (
            openai.failed(failure) if row.request and self.as_openai else {"error": failure.message}
        )
        return fields | ({"retry": True} if failure.status == 503 else {})
