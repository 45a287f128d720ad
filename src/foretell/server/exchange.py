"""One request from its first byte to its last: what it holds, and its line in the log."""

import logging
import math
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foretell.core.results import Progress, Stats, ratio
from foretell.server.page import FILES, MARKDOWN

log = logging.getLogger("foretell")

_KEY = "foretell.exchange"
_POLLED = ("/health", "/metrics", "/v1/models", MARKDOWN, *FILES)
_PROGRESS_SECONDS = 10  # between lines in the log


@dataclass
class Exchange:
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    held: ExitStack = field(default_factory=ExitStack)  # let go of when the response has ended
    status: int = 499  # as nginx logs a client that left
    stats: list[Stats] = field(default_factory=list)  # of each finished choice
    warnings: dict[str, str] = field(default_factory=dict)  # by the name of the field
    progress: Progress | None = None  # of a prompt that takes long to read
    _logged: float = -math.inf  # when that last was

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope[_KEY]
        return exchange

    def report_prefill(self, progress: Progress) -> None:
        self.progress = progress
        if progress.done < progress.total and time.monotonic() > self._logged + _PROGRESS_SECONDS:
            self._logged = time.monotonic()
            log.info("id=%s has read %s", self.id, progress)

    def figures(self) -> str:
        def total(name: str) -> int:
            return sum(getattr(each, name) for each in self.stats)

        if not self.stats:
            return ""
        a_pass = ratio(total("new_tokens") - len(self.stats), total("target_passes")) or 1
        return (
            f" prompt_tokens={total('prompt_tokens')} cached_tokens={total('cached_tokens')}"
            f" new_tokens={total('new_tokens')}"
            f" prefill_seconds={max(each.prefill_seconds for each in self.stats):.3f}"
            f" decode_seconds={max(each.decode_seconds for each in self.stats):.3f}"
            f" tokens_per_pass={a_pass:.2f}"
        )


class Exchanges:
    """The middleware. Nothing that a client wrote goes into the log, not even an unknown path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            return await self._app(scope, receive, send)
        exchange = scope[_KEY] = Exchange()
        start = time.monotonic()

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            await send(message)

        try:
            with exchange.held:
                return await self._app(scope, receive, labelled)
        except TimeoutError:  # the client stopped reading
            exchange.status = 408
        except Exception:
            exchange.status = 500
            raise
        finally:
            route, seconds = getattr(scope.get("route"), "path", "-"), time.monotonic() - start
            if exchange.warnings:
                log.warning("id=%s has warnings on %s", exchange.id, ", ".join(exchange.warnings))
            log.info(
                "id=%s route=%s status=%d seconds=%.3f%s",
                *(exchange.id, route, exchange.status, seconds, exchange.figures()),
            )
