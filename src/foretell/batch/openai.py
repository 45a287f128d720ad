"""The rows of an OpenAI batch file. The server's own routes answer them, with no HTTP."""

import json

from foretell.batch.settings import merged
from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.prompts.rows import ApiRequest
from foretell.runtime.runtime import Runtime
from foretell.server.bodies import Body
from foretell.server.encoding import Json, fragments
from foretell.server.errors import Failure
from foretell.server.exchange import Exchange
from foretell.server.replies import Reply, Serving
from foretell.server.routes import ROUTES
from foretell.server.settings import Settings
from foretell.settings.options import Options

_UNSET: tuple[object, ...] = (None, "", [])


class _WithFlags(Body):
    """A body under whose own options lie the command's."""

    _flags: Options

    def options(self) -> Options:
        flags = self._flags.copy()
        if self.response_format:  # even one that asks for plain text
            flags.pop("response_format", None)
        own = super().options().items()
        return merged(flags, {k: v for k, v in own if k not in flags or v not in _UNSET})


_BODIES: dict[str, type[_WithFlags]] = {
    url: type(ROUTES[url][0].__name__, (_WithFlags, ROUTES[url][0]), {"__module__": __name__})
    for url in ("/v1/chat/completions", "/v1/completions", "/v1/responses")
}


def read_request(
    runtime: Runtime, request: ApiRequest, options: Options, system: str | None
) -> Reply:
    """`options` and `system` fill in what the body leaves out. Its `model` is ignored."""
    url = request.url
    if url not in _BODIES:
        raise ForetellError(f"a row's url must be one of {', '.join(_BODIES)}, not {url}")
    if system is not None and request.is_chat and not request.has_system:
        request = request.with_system(system)
    given = {name: value for name, value in request.body.items() if value is not None}
    body = _BODIES[url].model_validate(given | {"stream": False})
    body._flags = options
    serving = Serving(runtime, Settings(runtime.models.source.name), Exchange())
    serving.warn(body.warnings())
    reply = ROUTES[url][1](serving, body)
    assert isinstance(reply, Reply)
    return reply


def wait_for(reply: Reply, *, whole: bool) -> Json:
    """A row of an OpenAI batch result or, if not `whole`, its one choice as any other row's."""
    body = json.loads("".join(fragments(reply.wait())))
    if not whole:
        return as_dict(reply.results[0])
    reason = min(result.finish_reason for result in reply.results.values())  # "length", if any is
    response = {"status_code": 200, "request_id": reply.serving.exchange.id, "body": body}
    return {"response": response, "error": None, "finish_reason": reason}


def failed(failure: Failure) -> Json:
    code = failure.code or failure.body()["error"]["type"]
    return {"response": None, "error": {"code": code, "message": failure.message}}
