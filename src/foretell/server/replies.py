"""A running request, as a response or as a stream of events. Each API gives them its own shape."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field, replace

from foretell.core.results import Piece, Result, ratio
from foretell.engine.job import Job, Listener
from foretell.engine.request import Request
from foretell.runtime.loaded import LoadedModel
from foretell.runtime.requests import RequestBuilder
from foretell.server.bodies import Body
from foretell.server.encoding import Json, chunks, fragments
from foretell.server.errors import Failure
from foretell.server.exchange import Exchange
from foretell.server.settings import MOST_COUNTED_TOKENS, Settings
from foretell.settings.options import Options, merged
from foretell.text.tokenizer import Prompt

LEAD = 32  # rounds that a job may run ahead of a slow reader, who then holds up only itself
_UNSET: tuple[object, ...] = (None, "", [])


@dataclass(frozen=True)
class Serving:
    """What a route is given. A route tokenizes, so it runs off the event loop."""

    model: LoadedModel
    settings: Settings
    exchange: Exchange
    scope: bytes = b""  # of its client
    created: int = field(default_factory=lambda: int(time.time()))

    def options(self, body: Body) -> Options:
        defaults = self.settings.defaults.copy()
        if body.response_format:  # even one that asks for plain text
            defaults.pop("response_format", None)
        own = body.options().items()
        return merged(defaults, {k: v for k, v in own if k not in defaults or v not in _UNSET})

    def read(self, prompt: Prompt, options: Options, body: Body) -> Request:
        """The engine's request, kept to its client's caches."""
        request = self.model.request(prompt, options, inline=self.settings.inline_reasoning)
        sampling = body.windowed(request.sampling, self.model.requests.context)
        scope, report = (request.scope, self.scope), self.exchange.report_prefill
        return replace(request, sampling=sampling, scope=scope, on_prefill=report)

    @property
    def counter(self) -> RequestBuilder:
        """It goes on past the context: that is what a client counts tokens to find out."""
        return replace(self.model.requests, context=MOST_COUNTED_TOKENS)


class Reply(ABC):
    names_events = True  # each event's type is also the event's name in the stream
    patience: float = 10  # seconds; clients give up on a silent stream, and a prompt takes minutes

    def __init__(self, serving: Serving, requests: Sequence[Request]) -> None:
        self.serving = serving
        self.requests = requests
        self.results: dict[int, Result] = {}  # by the request's index
        self.refusal: Exception | None = None  # that must come within the stream

    def begin(self) -> Iterable[Json]:
        return ()

    def waiting(self) -> Json | None:
        """The event that ends a silence. None is a comment."""
        return None

    @abstractmethod
    def advance(self, index: int, piece: Piece) -> Iterable[Json]:
        """The events for a request's next piece. It is called also when nothing is streamed."""

    def end(self) -> Iterable[Json]:
        return ()

    def failed(self, failure: Failure) -> Json:
        return failure.body()

    @abstractmethod
    def whole(self) -> Json: ...

    def total(self, name: str) -> int:
        return sum(getattr(result.stats, name) for result in self.results.values())

    def extras(self) -> Json:
        """Fields of our own, once every request has finished."""
        figures = {name: self.total(name) for name in ("target_passes", "drafted", "accepted")}
        decoded = self.total("new_tokens") - len(self.requests)
        speculation = {
            **figures,
            "tokens_per_pass": ratio(decoded, figures["target_passes"]),
            "acceptance_rate": ratio(figures["accepted"], figures["drafted"]),
        }
        warnings = [f"{name}: {text}" for name, text in self.serving.exchange.warnings.items()]
        return {"speculation": speculation} | ({"warnings": warnings} if warnings else {})

    def wait(self, jobs: Sequence[Job]) -> Json:
        """The whole response, from the jobs of its requests, with no event loop."""
        list(self.begin())
        for index, job in enumerate(jobs):
            for piece in job.pieces():
                self._receive(index, piece)
        list(self.end())
        return self.whole()

    async def respond(self, listener: Listener) -> Json:
        async for _ in self._events(listener):
            pass
        return self.whole()

    async def stream(self, listener: Listener) -> AsyncIterator[str]:
        try:
            async for event in self._events(listener):
                async for chunk in self._encoded(event):
                    yield chunk
        except Exception as error:  # the status has been sent, so it goes in the stream
            failure = Failure.of(error)
            self.serving.exchange.status = failure.status
            async for chunk in self._encoded(self.failed(failure)):
                yield chunk
        if not self.names_events:
            yield "data: [DONE]\n\n"

    def _encoded(self, event: Json | None) -> AsyncIterator[str]:
        if event is None:
            return chunks([": waiting\n\n"])
        name = f"event: {event['type']}\n" if self.names_events else ""
        return chunks([name, "data: "], fragments(event), ["\n\n"])

    async def _events(self, listener: Listener) -> AsyncIterator[Json | None]:
        for event in self.begin():
            yield event
        if self.refusal:
            raise self.refusal
        sent = time.monotonic()
        async for news in listener.pieces(self.patience):
            events: Sequence[Json | None] = self._receive(*news) if news else []
            if not events and (not news or time.monotonic() > sent + self.patience):
                events = [self.waiting()]
            for each in events:
                yield each
                sent = time.monotonic()
        for event in self.end():
            yield event

    def _receive(self, index: int, piece: Piece) -> list[Json]:
        if piece.result:
            self.results[index] = piece.result
            self.serving.exchange.stats.append(piece.result.stats)
        return list(self.advance(index, piece))
