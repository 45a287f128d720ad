"""The routes."""

import asyncio
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from foretell.api.runtime import Runtime
from foretell.core.errors import ForetellError
from foretell.server.choices import Choice, Json
from foretell.server.errors import error_response, json_response
from foretell.server.guards import Guards
from foretell.server.metrics import Metrics
from foretell.server.plans import plan_chat, plan_completion
from foretell.server.replies import Reply
from foretell.server.schemas import Body, ChatBody, CompletionBody
from foretell.server.settings import Settings

AnyBody = TypeVar("AnyBody", bound=Body)


class Service:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._metrics = Metrics(runtime.scheduler)
        self._started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()

    async def chat(self, body: ChatBody, request: Request) -> Response:
        return await self._answer(plan_chat, body, request)

    async def completion(self, body: CompletionBody, request: Request) -> Response:
        return await self._answer(plan_completion, body, request)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._settings.name)]}

    async def model(self, name: str) -> Json:
        if name != self._settings.name:
            raise HTTPException(404, f"this server has only the model {self._settings.name}")
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "foretell",
            "max_model_len": self._runtime.reader.context,
        }

    async def health(self) -> Json:
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(
        self, plan: Callable[[Runtime, AnyBody], list[Choice]], body: AnyBody, request: Request
    ) -> Response:
        await self.model(body.model or self._settings.name)
        self._check_room(1)  # before the work of tokenizing
        choices = await run_in_threadpool(plan, self._runtime, body)
        self._check_room(len(choices))
        reply = Reply(self._runtime.scheduler, self._metrics, self._settings.name, choices)
        watcher = asyncio.create_task(_cancel_on_leaving(request, reply))
        self._watchers.add(watcher)  # the event loop holds only a weak reference
        watcher.add_done_callback(self._watchers.discard)
        if not body.stream:
            return json_response(await reply.whole())
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(
            reply.events(with_usage=with_usage), media_type="text/event-stream"
        )

    def _check_room(self, choices: int) -> None:
        most = self._settings.max_queue
        if choices > most:
            raise ForetellError(f"this server takes at most {most} choices at a time")
        if len(self._runtime.scheduler) + choices > most:
            raise HTTPException(429, f"the queue of {most} is full", {"Retry-After": "1"})


async def _cancel_on_leaving(request: Request, reply: Reply) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    reply.cancel()


def create_app(runtime: Runtime, settings: Settings) -> FastAPI:
    service = Service(runtime, settings)
    app = FastAPI(title="Foretell", version=version("foretell"), docs_url=None, redoc_url=None)
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.completion)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (HTTPException, RequestValidationError, ForetellError, Exception):
        app.add_exception_handler(kind, handle)
    app.add_middleware(Guards, settings=settings)
    if settings.origins:  # outside the guards, because a preflight request carries no key
        everything = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=everything,
            allow_headers=everything,
        )
    return app
