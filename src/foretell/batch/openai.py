"""The rows of an OpenAI batch file. The server's own routes answer them, with no HTTP."""

import json
from typing import Any

from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.prompts.rows import as_prompt
from foretell.runtime.runtime import Runtime
from foretell.server.bodies import Body
from foretell.server.encoding import Json, fragments
from foretell.server.errors import Failure
from foretell.server.exchange import Exchange
from foretell.server.replies import Reply, Serving
from foretell.server.routes import ROUTES
from foretell.server.settings import Settings
from foretell.settings.options import Options

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


def read_request(
    runtime: Runtime, url: str, body: Json, options: Options, system: str | None
) -> Reply:
    """`options` and `system` fill in what the body leaves out. Its `model` is ignored."""
    if url not in _URLS:
        raise ForetellError(f"a row's url must be one of {', '.join(_URLS)}, not {url}")
    kind, route = ROUTES[url]
    given: dict[str, Any] = {"max_tokens": body.get("max_output_tokens"), **body}
    fields = {name: value for name, value in options.items() if name in Body.model_fields}
    fields |= {name: value for name, value in given.items() if value is not None}
    if (
        isinstance(messages := body.get("messages"), list)
        and messages
        and isinstance(messages[0], dict)
    ):
        fields["messages"] = as_prompt(messages, raw=False, system=system)
    settings = Settings(runtime.models.source.name, think=options.get("think"))
    serving, checked = (
        Serving(runtime, settings, Exchange()),
        kind.model_validate(fields | {"stream": False}),
    )
    assert isinstance(checked, Body)
    serving.warn(checked.warnings())
    reply = route(serving, checked)
    assert isinstance(reply, Reply)
    return reply


def wait_for(reply: Reply, *, whole: bool) -> Json:
    """A row of an OpenAI batch result or, if not `whole`, the first choice as any other row's."""
    body = json.loads("".join(fragments(reply.wait())))
    if not whole:
        return as_dict(reply.results[0])
    reason = min(result.finish_reason for result in reply.results.values())  # "length", if any is
    response = {"status_code": 200, "request_id": reply.serving.exchange.id, "body": body}
    return {"response": response, "error": None, "finish_reason": reason}


def failed(failure: Failure) -> Json:
    code = failure.code or failure.body()["error"]["type"]
    return {"response": None, "error": {"code": code, "message": failure.message}}
