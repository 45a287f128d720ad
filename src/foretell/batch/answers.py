"""Rows in, rows out, in order, with enough in flight to keep the batch full."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from foretell.batch import openai
from foretell.batch.layouts import kept_name
from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.engine.job import Job, cancel
from foretell.prompts.rows import Row, ToPrompt
from foretell.runtime.loaded import LoadedModel
from foretell.server.errors import Failure
from foretell.server.replies import Reply
from foretell.settings.options import Options, for_any_prompt, merged

_IN_FLIGHT = 64


class _Started(NamedTuple):
    row: Row
    jobs: Sequence[Job] = ()
    reply: Reply | None = None  # if it is to be answered as the OpenAI API would
    error: Exception | None = None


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
        waiting = deque[_Started]()
        try:
            for row in rows:
                waiting.append(self._start(row))
                if len(waiting) == _IN_FLIGHT:
                    yield self._finish(waiting.popleft())
            while waiting:
                yield self._finish(waiting.popleft())
        finally:
            cancel(job for started in waiting for job in started.jobs)

    def _start(self, row: Row) -> _Started:
        try:
            options, reply = merged(self.options, row.settings), None
            if row.request:
                reply = openai.read_request(self.model, row.request, options, self.system)
                requests = reply.requests
            elif row.error:
                raise ForetellError(row.error)
            else:
                requests = [self.model.request(self.to_prompt(row.content), options)]
            if len(requests) > 1 and not self.as_openai:
                raise ForetellError(
                    f"it asks for {len(requests)} answers, and a row of a .csv holds one; "
                    "write JSON Lines"
                )
        except (ForetellError, ValidationError) as error:
            return _Started(row, error=error)
        return _Started(row, self.model.submit(requests), reply if self.as_openai else None)

    def _finish(self, started: _Started) -> dict[str, Any]:
        row, jobs, reply, refusal = started
        needs_id = row.id is None and row.request and self.as_openai
        own_id = f"batch_req_{row.line}" if needs_id else row.id
        head = {"line": row.line, "id": own_id} | {kept_name(k): v for k, v in row.kept.items()}
        if refusal:
            return head | self._failed(row, refusal)
        try:
            return head | (openai.answered(reply, jobs) if reply else as_dict(jobs[0].result()))
        except ForetellError as error:
            return head | self._failed(row, error)
        finally:
            cancel(jobs)

    def _failed(self, row: Row, error: Exception) -> dict[str, Any]:
        failure = Failure.of(error)
        fields = (
            openai.failed(failure) if row.request and self.as_openai else {"error": failure.message}
        )
        return fields | ({"retry": True} if failure.status == 503 else {})
