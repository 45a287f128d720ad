"""A running request, as a response or as a stream of events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from foretell.core.results import ratio
from foretell.engine.scheduler import Scheduler
from foretell.server.choices import ChatChoice, Choice, Json
from foretell.server.errors import error_body, status_and_message
from foretell.server.metrics import Metrics


class Reply:
    """Submits the choices. Their pieces wait in memory, so a slow reader holds up nobody."""

    def __init__(
        self, scheduler: Scheduler, metrics: Metrics, model: str, choices: Sequence[Choice]
    ) -> None:
        self._scheduler = scheduler
        self._metrics = metrics
        self._choices = choices
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        for choice in choices:
            choice.job.notify = self._wake
        scheduler.submit([choice.job for choice in choices])

    def cancel(self) -> None:
        self._scheduler.cancel([choice.job for choice in self._choices])

    async def whole(self) -> Json:
        async for _ in self._deltas():
            pass
        kind = "chat.completion" if self._is_chat else "text_completion"
        choices = [choice.whole() for choice in self._choices]
        figures = {"usage": self._usage(), "speculation": self._speculation()}
        return {**self._head, "object": kind, "choices": choices, **figures}

    async def events(self, *, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion"
        }
        try:
            async for delta in self._deltas():
                done = all(choice.result for choice in self._choices)
                figures = {"speculation": self._speculation()} if done else {}
                yield _event({**head, "choices": [delta], **figures})
            if with_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except Exception as error:  # the status has been sent, so it goes in the stream
            yield _event(error_body(*status_and_message(error)))
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[Json]:
        try:
            while not all(choice.result for choice in self._choices):
                await self._ready.wait()
                self._ready.clear()
                for choice in self._choices:
                    while not choice.job.outbox.empty():
                        piece = self._scheduler.receive(choice.job)
                        if piece.result:
                            self._metrics.count(piece.result.stats)
                        yield choice.advance(piece)
        finally:
            self.cancel()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._ready.set)

    def _total(self, field: str, choices: Sequence[Choice] = ()) -> int:
        return sum(getattr(c.result.stats, field) for c in choices or self._choices if c.result)

    def _usage(self) -> Json:
        firsts = [choice for choice in self._choices if not choice.job.generation.request.choice]
        prompt = self._total("prompt_tokens", firsts)
        completion = sum(choice.completion_tokens for choice in self._choices)
        accepted = self._total("prediction_accepted")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._total("cached_tokens", firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": self._total("prediction_drafted") - accepted,
            },
        }

    def _speculation(self) -> Json:
        figures = {field: self._total(field) for field in ("target_passes", "drafted", "accepted")}
        decoded = self._total("new_tokens") - len(self._choices)
        return {
            **figures,
            "tokens_per_pass": ratio(decoded, figures["target_passes"]),
            "acceptance_rate": ratio(figures["accepted"], figures["drafted"]),
        }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
