"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

import logging
from typing import NamedTuple

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from foretell.core.errors import AnswerError, ContextLengthError, ForetellError, UnavailableError
from foretell.server.encoding import Json, json_response

_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_NO_THREADS = "thread_unsupported_request"  # on which Anthropic's client sends all the messages


class ThreadError(ForetellError):
    """A request wants the server to keep its conversation, as one of Anthropic's threads."""


class Failure(NamedTuple):
    status: int
    message: str
    code: str | None = None

    @staticmethod
    def of(error: Exception) -> "Failure":
        match error:
            case HTTPException():
                return Failure(error.status_code, error.detail, _CODES.get(error.status_code))
            case ValidationError():
                problems = error.errors(include_input=False, include_url=False)[:3]
                named = (f"{'.'.join(map(str, p['loc'])) or 'body'}: {p['msg']}" for p in problems)
                return Failure(400, "; ".join(named))
            case ContextLengthError():
                return Failure(400, str(error), "context_length_exceeded")
            case AnswerError():  # not a 5xx: clients would retry, and often get the same answer
                return Failure(422, str(error), "invalid_answer")
            case ThreadError():
                return Failure(400, str(error), _NO_THREADS)
            case UnavailableError():
                return Failure(503, str(error))
            case MemoryError():
                return Failure(503, "memory ran out")
            case ForetellError():
                return Failure(400, str(error))
            case ClientDisconnect():
                return Failure(499, "the client has left")
        logging.getLogger("foretell").error("A request failed", exc_info=error)
        return Failure(500, "the server failed on this request")

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else None)
        # Its clients shorten the conversation when they see these words.
        prefix = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        error = Json(type=kind or "invalid_request_error", message=prefix + self.message)
        if self.code == _NO_THREADS:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}


def error_response(error: Exception, path: str) -> Response:
    failure = Failure.of(error)
    body = failure.anthropic_body() if path.startswith("/v1/messages") else failure.body()
    response = json_response(body, failure.status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
