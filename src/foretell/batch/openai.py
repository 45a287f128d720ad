"""The rows of an OpenAI batch file. The server's own routes answer them, with no HTTP."""

import json
from collections.abc import Sequence

from foretell.core.errors import ForetellError
from foretell.engine.job import Job
from foretell.prompts.rows import ApiRequest
from foretell.runtime.loaded import LoadedModel
from foretell.server.encoding import Json, fragments
from foretell.server.errors import Failure
from foretell.server.exchange import Exchange
from foretell.server.replies import Reply, Serving
from foretell.server.routes import ROUTES
from foretell.server.settings import Settings
from foretell.settings.options import Options

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


def read_request(
    model: LoadedModel, request: ApiRequest, options: Options, system: str | None
) -> Reply:
    """`options` and `system` fill in what the body leaves out. Its `model` is ignored."""
    url = request.url
    if url not in _URLS:
        raise ForetellError(f"a row's url must be one of {', '.join(_URLS)}, not {url}")
    if system is not None and request.is_chat and not request.has_system:
        request = request.with_system(system)
    kind, route = ROUTES[url]
    body = kind.model_validate(request.body | {"stream": False})
    exchange = Exchange(warnings=body.warnings())
    reply = route(Serving(model, Settings(model.name, defaults=options), exchange), body)
    assert isinstance(reply, Reply)
    return reply


def answered(reply: Reply, jobs: Sequence[Job]) -> Json:
    """Waits for a row of an OpenAI batch result."""
    body = json.loads("".join(fragments(reply.wait(jobs))))
    reason = min(result.finish_reason for result in reply.results.values())  # "length", if any is
    response = {"status_code": 200, "request_id": reply.serving.exchange.id, "body": body}
    return {"response": response, "error": None, "finish_reason": reason}


def failed(failure: Failure) -> Json:
    code = failure.code or failure.body()["error"]["type"]
    return {"response": None, "error": {"code": code, "message": failure.message}}
