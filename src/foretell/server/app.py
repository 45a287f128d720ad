"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from foretell.api.runtime import Runtime
from foretell.core.errors import ForetellError, UnavailableError, explained
from foretell.server.choices import Choice
from foretell.server.encoding import Json, json_response
from foretell.server.errors import error_response
from foretell.server.exchange import Exchange, Exchanges
from foretell.server.guards import Guards
from foretell.server.metrics import Metrics
from foretell.server.plans import plan_chat, plan_completion
from foretell.server.replies import Reply
from foretell.server.schemas import Body, ChatBody, CompletionBody
from foretell.server.settings import Settings

AnyBody = TypeVar("AnyBody", bound=Body)

_PLANNERS = 2  # threads that parse and tokenize, which takes about a hundred times a body's size


class Service:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._places = 0  # taken in the queue
        self._metrics = Metrics(runtime.scheduler, lambda: self._places)
        self._started = int(time.time())
        self._planners = ThreadPoolExecutor(_PLANNERS, "foretell-planner")

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, plan_chat)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, plan_completion)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._settings.name)]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "foretell",
            "max_model_len": self._runtime.reader.context,
        }

    async def health(self) -> Json:
        if reason := self._runtime.scheduler.stopped:
            raise UnavailableError(reason)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(
        self,
        request: Request,
        kind: type[AnyBody],
        plan: Callable[[Runtime, AnyBody], list[Choice]],
    ) -> Response:
        exchange = Exchange.of(request)

        def read(data: bytes) -> tuple[AnyBody, list[Choice]]:
            with explained("the body is not JSON"):
                fields = json.loads(data)
            body = kind.model_validate(fields)
            self._check_model(body.model or self._settings.name)
            return body, plan(self._runtime, body)

        try:
            with self._taking(1):
                data = b"".join([part async for part in request.stream()])
                body, choices = await asyncio.wrap_future(self._planners.submit(read, data))
            exchange.held.enter_context(self._taking(len(choices)))
            reply = Reply(self._runtime.scheduler, self._settings.name, choices, exchange)
            exchange.held.callback(self._metrics.count, exchange.stats)
            exchange.held.callback(reply.cancel)
            exchange.held.callback(asyncio.create_task(_cancel_on_leaving(request, reply)).cancel)
            if not body.stream:
                return json_response(await reply.whole())
        except Exception as error:
            return error_response(error)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(
            reply.events(with_usage=with_usage), media_type="text/event-stream"
        )

    def _check_model(self, name: str) -> None:
        if name != self._settings.name:
            raise HTTPException(404, f"this server has only the model {self._settings.name}")

    @contextmanager
    def _taking(self, places: int) -> Iterator[None]:
        most = self._settings.max_queue
        if places > most:
            raise ForetellError(f"this server takes at most {most} choices at a time")
        if self._places + places > most:
            raise HTTPException(429, f"the queue of {most} is full", {"Retry-After": "1"})
        self._places += places
        try:
            yield
        finally:
            self._places -= places


async def _cancel_on_leaving(request: Request, reply: Reply) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    reply.cancel()


def _described(path: str, body: type[Body]) -> Json:
    """For /openapi.json. The routes read their own bodies, off the event loop."""
    place = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = body.model_json_schema(ref_template=place + "/$defs/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def create_app(runtime: Runtime, settings: Settings) -> FastAPI:
    service = Service(runtime, settings)
    app = FastAPI(title="Foretell", version=version("foretell"), docs_url=None, redoc_url=None)
    for path, route, body in (
        ("/v1/chat/completions", service.chat, ChatBody),
        ("/v1/completions", service.completion, CompletionBody),
    ):
        app.post(path, openapi_extra=_described(path, body))(route)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (HTTPException, ForetellError, Exception):
        app.add_exception_handler(kind, handle)
    app.add_middleware(Guards, settings=settings)
    app.add_middleware(Exchanges)
    if settings.origins:  # outside the guards, because a preflight request carries no key
        everything = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=everything,
            allow_headers=everything,
        )
    return app
