"""A running request, as a response or as a stream of events."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from starlette.requests import ClientDisconnect

from foretell.core.results import ratio
from foretell.engine.scheduler import Scheduler
from foretell.server.choices import ChatChoice, Choice
from foretell.server.encoding import Json, chunks, fragments
from foretell.server.errors import Failure
from foretell.server.exchange import Exchange

_LEAD = 32  # rounds that a choice may run ahead of a slow reader, who then holds up only itself


class Reply:
    """Submits the choices."""

    def __init__(
        self, scheduler: Scheduler, model: str, choices: Sequence[Choice], exchange: Exchange
    ) -> None:
        self._scheduler = scheduler
        self._exchange = exchange
        self._choices = choices
        self._is_chat = isinstance(choices[0], ChatChoice)
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + exchange.id,
            "created": int(time.time()),
            "model": model,
        }
        self._ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        for choice in choices:
            choice.job.notify, choice.job.lead = self._wake, _LEAD
        scheduler.submit([choice.job for choice in choices])

    def cancel(self) -> None:
        self._scheduler.cancel([choice.job for choice in self._choices])
        for choice in self._choices:  # the cycle would hold the reply until a full collection
            choice.job.notify = lambda: None
        self._ready.set()

    async def whole(self) -> Json:
        deltas: list[list[Json]] = [[] for _ in self._choices]
        async for delta in self._deltas():
            deltas[delta["index"]].append(delta)
        kind = "chat.completion" if self._is_chat else "text_completion"
        choices = [choice.whole(deltas[choice.index]) for choice in self._choices]
        figures = {"usage": self._usage(), "speculation": self._speculation()}
        return {**self._head, "object": kind, "choices": choices, **figures}

    async def events(self, *, with_usage: bool) -> AsyncIterator[str]:
        async for event in self._events(with_usage):
            async for chunk in chunks(["data: "], fragments(event), ["\n\n"]):
                yield chunk
        yield "data: [DONE]\n\n"

    async def _events(self, with_usage: bool) -> AsyncIterator[Json]:
        head = self._head | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion"
        }
        try:
            async for delta in self._deltas():
                done = all(choice.result for choice in self._choices)
                figures = {"speculation": self._speculation()} if done else {}
                yield {**head, "choices": [delta], **figures}
            if with_usage:
                yield {**head, "choices": [], "usage": self._usage()}
        except Exception as error:  # the status has been sent, so it goes in the stream
            failure = Failure.of(error)
            self._exchange.status = failure.status
            yield failure.body()

    async def _deltas(self) -> AsyncIterator[Json]:
        while not all(choice.result for choice in self._choices):
            await self._ready.wait()
            self._ready.clear()
            for choice in self._choices:
                if choice.job.cancelled:
                    raise ClientDisconnect
                for _ in range(choice.job.outbox.qsize()):
                    piece = self._scheduler.receive(choice.job)
                    if piece.result:
                        self._exchange.stats.append(piece.result.stats)
                    yield choice.advance(piece)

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
