"""What a request must pass before its body is read, and the limits on its size and pace."""

import asyncio
import reprlib
import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foretell.server.errors import error_response
from foretell.server.hosts import is_allowed, own_origins
from foretell.server.page import FILES
from foretell.server.settings import MOST_BODY_BYTES, Settings


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await error_response(refusal, scope["path"])(scope, receive, send)
        patience, received = self._settings.client_timeout, 0
        deadline: float | None = asyncio.get_running_loop().time() + patience

        async def bounded_receive() -> Message:
            nonlocal received, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                problem = f"the body did not arrive within {patience:g} s"
                raise HTTPException(408, problem, {"Connection": "close"}) from None
            received += len(message.get("body", b""))  # a chunked body states no length
            if received > MOST_BODY_BYTES:
                raise _too_large()
            deadline = deadline if message.get("more_body") else None
            return message

        async def bounded_send(message: Message) -> None:
            async with asyncio.timeout(patience):
                await send(message)

        return await self._app(scope, bounded_receive, bounded_send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers, settings = Headers(scope=scope), self._settings
        is_guarded = scope["path"] != "/health"
        # Only HTTP/1.0 may send no Host, and no browser speaks it.
        if is_guarded and not is_allowed(headers.get("host", "localhost"), settings.hosts):
            name = reprlib.repr(headers["host"])
            return HTTPException(403, f"the Host {name} is not allowed; see --allow-host")
        # Withholding CORS headers would not do: a page could still start work that it cannot read.
        allowed = {*settings.origins, *own_origins(headers.get("host", ""), settings.hosts)}
        if "origin" in headers and not {"*", headers["origin"]} & allowed:
            return HTTPException(403, "this origin is not allowed; see --allow-origin")
        if is_guarded and settings.api_key and scope["path"] not in FILES:
            right = settings.api_key.encode()
            keys = (key.encode("latin-1") for key in credentials(headers))
            if not any(secrets.compare_digest(key, right) for key in keys):
                return HTTPException(401, "the API key is missing or wrong")
        return _too_large() if int(headers.get("content-length", 0)) > MOST_BODY_BYTES else None


def credentials(headers: Headers) -> list[str]:
    """What a client says it is known by. A key is the same in either header."""
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    given = {token if scheme.lower() == "bearer" else authorization, headers.get("x-api-key", "")}
    return sorted(given - {""})


def _too_large() -> HTTPException:
    return HTTPException(413, f"the body is larger than {MOST_BODY_BYTES} bytes")
