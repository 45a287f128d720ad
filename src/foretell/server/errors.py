"""Errors in OpenAI's shape."""

import json
import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foretell.core.errors import ForetellError

_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}


def json_response(body: object, status: int = 200) -> Response:
    """All ASCII, so that a lone surrogate that a client sent can be quoted back to it."""
    return Response(json.dumps(body), status, media_type="application/json")


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        problems = error.errors()[:3]
        places = (".".join(map(str, problem["loc"][1:])) or "body" for problem in problems)
        return 400, "; ".join(f"{at}: {p['msg']}" for at, p in zip(places, problems, strict=True))
    if isinstance(error, ForetellError):
        return 400, str(error)
    logging.getLogger("foretell").error("A request failed", exc_info=error)
    return 500, "the server failed on this request"


def error_body(status: int, message: str) -> dict[str, Any]:
    too_long = "maximum context length is" in message
    code = "context_length_exceeded" if too_long else _CODES.get(status)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(error: Exception) -> Response:
    status, message = status_and_message(error)
    response = json_response(error_body(status, message), status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
