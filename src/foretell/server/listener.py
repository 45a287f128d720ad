"""The app on a socket, under uvicorn."""

import asyncio
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from foretell.server.settings import GRACE_SECONDS, Settings


class _Connection(H11Protocol):
    """uvicorn would keep for ever a connection that never finishes its headers, or whose client
    never reads the end of a reply. The app sees neither."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._patience, self._check, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self, ended_before: object) -> None:
        busy = self.cycle and not self.cycle.response_complete and not self.transport.is_closing()
        if busy or self.cycle is not ended_before:
            self._timer = self.loop.call_later(
                self._patience, self._check, None if busy else self.cycle
            )
        else:
            self.transport.abort()


def new_server(app: ASGIApp, settings: Settings) -> uvicorn.Server:
    connection: Any = partial(_Connection, settings.client_timeout)
    config = uvicorn.Config(
        app, log_level="warning", http=connection, timeout_graceful_shutdown=GRACE_SECONDS
    )
    return uvicorn.Server(config)
