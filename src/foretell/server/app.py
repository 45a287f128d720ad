"""The web application: its queue, and the way from a request to its route."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foretell.core.errors import ForetellError, UnavailableError, explained
from foretell.runtime.loaded import LoadedModel
from foretell.server.bodies import Body, Named
from foretell.server.encoding import Json, json_response
from foretell.server.errors import error_response
from foretell.server.exchange import Exchange, Exchanges
from foretell.server.guards import Guards, credentials
from foretell.server.metrics import Metrics
from foretell.server.offers import Offers, OneModel
from foretell.server.page import add_page
from foretell.server.replies import LEAD, Reply, Serving
from foretell.server.routes import ROUTES
from foretell.server.settings import Settings

_PLANNERS = 2  # threads that parse and tokenize, which takes about a hundred times a body's size

_Value = TypeVar("_Value")


class Service:
    def __init__(self, offers: Offers, settings: Settings) -> None:
        self._offers = offers
        self._settings = settings
        self._places = 0  # taken in the queue
        self._metrics = Metrics(offers.engine, lambda: self._places)
        self._started = int(time.time())
        self._planners = ThreadPoolExecutor(_PLANNERS, "foretell-planner")

    async def post(self, request: Request) -> Response:
        try:
            return await self._answer(request)
        except Exception as error:
            return error_response(error, request.url.path)

    async def models(self) -> Json:
        common = {"object": "model", "created": self._started, "owned_by": "foretell"}
        listed = await asyncio.to_thread(self._offers.listed)
        return {"object": "list", "data": [{"id": n} | common | own for n, own in listed.items()]}

    async def model(self, name: str) -> Json:
        await asyncio.to_thread(self._offers.named, name)
        for each in (await self.models())["data"]:
            if each["id"] == name:
                return dict(each)
        raise HTTPException(404, "this server has no such model")

    async def health(self) -> Json:
        if reason := self._offers.engine.scheduler.stopped:
            raise UnavailableError(reason)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        kind, route = ROUTES[request.scope["route"].path]
        keys = credentials(request.headers)

        def read(data: bytes) -> tuple[Named, str]:
            with explained("the body is not JSON"):
                fields = json.loads(data)
            body = kind.model_validate(fields)
            exchange.warnings = body.warnings()
            return body, self._offers.named(body.model)

        with self._taking(1):
            body, name = await self._plan(read, b"".join([part async for part in request.stream()]))
            loading = exchange.held.enter_context(self._offers.hold(name))
            if not loading.done():
                await _unless_left(request, asyncio.wrap_future(loading))
            model, settings = loading.result(), replace(self._settings, name=name)
            scope = b"" if settings.has_one_client else body.scope(keys)
            reply = await self._plan(route, Serving(model, settings, exchange, scope), body)
        exchange.held.enter_context(
            self._taking(len(reply.requests) if isinstance(reply, Reply) else 1)
        )
        if not isinstance(reply, Reply):
            return json_response(reply)
        listener = model.listen(reply.requests, LEAD)
        exchange.held.callback(self._metrics.count, exchange.stats)
        exchange.held.callback(listener.cancel)
        if isinstance(body, Body) and body.stream:  # which itself notices a client that leaves
            return StreamingResponse(reply.stream(listener), media_type="text/event-stream")
        return json_response(await _unless_left(request, reply.respond(listener)))

    def _plan(self, work: Callable[..., _Value], *arguments: object) -> Awaitable[_Value]:
        return asyncio.wrap_future(self._planners.submit(work, *arguments))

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


async def _unless_left(request: Request, work: Awaitable[_Value]) -> _Value:
    """The body has been read, so all that can still be received is the client's leaving."""
    answer, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        leaving.cancel()


def _described(path: str, body: type[Named]) -> Json:
    """For /openapi.json. The routes read their own bodies, off the event loop."""
    place = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = body.model_json_schema(ref_template=place + "/$defs/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def create_app(models: LoadedModel | Offers, settings: Settings) -> FastAPI:
    offers = OneModel(settings.name, models) if isinstance(models, LoadedModel) else models
    service = Service(offers, settings)
    app = FastAPI(title="Foretell", version=version("foretell"), docs_url=None, redoc_url=None)
    for path, (body, route) in ROUTES.items():
        app.post(path, name=route.__name__, openapi_extra=_described(path, body))(service.post)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    add_page(app)

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error, request.url.path)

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
