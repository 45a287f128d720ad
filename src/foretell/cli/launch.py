"""`foretell launch`."""

import http.client
import json
import logging
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from typer import Argument, Exit, Option

from foretell.architectures.families import describe
from foretell.cli.agents import AGENTS, Connection, Endpoint
from foretell.cli.flags import DiskFlags, DraftFlag, DraftFlags, ModelFlags
from foretell.cli.terminal import note
from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.runtime.loaded import LoadedModel
from foretell.runtime.sources import Source
from foretell.settings.spec import DEFAULT_MODEL, ModelSpec

_HOST = "127.0.0.1"
_CMD_SYNTAX = re.compile(r"[&|<>^%\r\n]")  # no quoting is sure to keep it as text
_LEAST_CONTEXT = 16_000  # tokens; an agent's first prompt takes up to about 12,500
_PROBE_SECONDS = 10


def launch(
    agent: Annotated[str, Argument(help=f"{', '.join(AGENTS)}.")],
    target: ModelFlags,
    disk: DiskFlags,
    arguments: Annotated[list[str] | None, Argument(help="After --, for the agent.")] = None,
    draft: DraftFlag = "auto",
    port: Annotated[int, Option(min=1, max=65535, help="Of a server that may be running.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="FORETELL_API_KEY", help="That server's.")] = None,
    prints: Annotated[
        bool, Option("--print", help="Show the settings, and start nothing.")
    ] = False,
) -> None:
    """Start a coding agent on a local model, with a server of its own if none has that model."""
    connect = AGENTS[checks.one_of("the agent", agent, AGENTS)]
    if not (program := shutil.which(agent)) and not prints:
        raise ForetellError(f"{agent} is not installed, or is not on the PATH")
    name, key = target.spec.model, api_key or "unused"
    is_plain = target.spec == ModelSpec(name) and (draft, target.drafting) == ("auto", DraftFlags())
    endpoint = _running(port, key, name) if is_plain else None
    if prints:
        if not endpoint:
            note(f"For `foretell serve --model {shlex.quote(name)} --port {port}`:")
            context = target.spec.max_context or describe(Source.of(target.spec).origin).context
            endpoint = Endpoint(f"http://{_HOST}:{port}", key, name, context)
        print(_as_shell(agent, connect(endpoint, Path()), arguments or ()))
        return
    with ExitStack() as stack:
        if not endpoint:
            model = stack.enter_context(closing(target.loader(draft, **disk.config)()))
            endpoint = stack.enter_context(_serving(model))
        note(f"Starting {agent} on {endpoint.model}, with a context of {endpoint.context:,} tokens")
        if endpoint.context < _LEAST_CONTEXT and agent != "aider":
            note("That may not even hold the agent's own instructions")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="foretell-")))
        raise Exit(_run(str(program), connect(endpoint, folder), arguments or ()))


def _running(port: int, key: str, name: str) -> Endpoint | None:
    """A server of ours that has this model. If none was named, its own first choice."""
    if _get(port, "/health", {}) != {"status": "ok"}:  # so that no other program gets the key
        return None
    listing = _get(port, "/v1/models", {"Authorization": f"Bearer {key}"}).get("data", [])
    models = [each for each in listing if each.get("owned_by") == "foretell"]
    matching = [each for each in models if name == each["id"] or name.endswith(f"/{each['id']}")]
    if name == DEFAULT_MODEL:
        matching = [each for each in models if each.get("loaded")] or matching
    for each in matching:
        return Endpoint(
            f"http://{_HOST}:{port}", key, each["id"], each["max_model_len"] or _LEAST_CONTEXT
        )
    return None


def _get(port: int, path: str, headers: dict[str, str]) -> dict[str, Any]:
    with (
        suppress(OSError, ValueError, TypeError, http.client.HTTPException),
        closing(http.client.HTTPConnection(_HOST, port, timeout=_PROBE_SECONDS)) as connection,
    ):
        connection.request("GET", path, headers=headers)
        return {**json.load(connection.getresponse())}
    return {}


@contextmanager
def _serving(model: LoadedModel) -> Iterator[Endpoint]:
    """In this process, so that it cannot outlive it. Only the agent has the key, and all its
    sessions share their cached prompts."""
    from foretell.server.app import create_app
    from foretell.server.listener import new_server
    from foretell.server.settings import Settings

    key, name = secrets.token_urlsafe(24), Path(model.name).name.removesuffix(".gguf")
    settings = Settings(name, key, has_one_client=True)
    server = new_server(create_app(model, settings), settings)
    with socket.create_server((_HOST, 0)) as listener, _logging_to_file():
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://{_HOST}:{listener.getsockname()[1]}"
            yield Endpoint(url, key, name, model.requests.context)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def _logging_to_file() -> Iterator[None]:
    """The terminal is the agent's."""
    handler: logging.Handler = logging.NullHandler()
    with suppress(OSError):
        file = platformdirs.user_log_path("foretell", ensure_exists=True) / "launch.log"
        handler = logging.FileHandler(file, "w", "utf-8")
        note(f"The server's log is {file}")
    usual = {log: log.handlers for log in map(logging.getLogger, ("foretell", "uvicorn"))}
    for log in usual:
        log.handlers = [handler]
    try:
        yield
    finally:
        for log, handlers in usual.items():
            log.handlers = handlers
        handler.close()


def _run(program: str, connection: Connection, arguments: Sequence[str]) -> int:
    words, variables = [program, *connection.arguments, *arguments], connection.variables
    is_script = program.lower().endswith((".cmd", ".bat"))  # as npm installs them on Windows
    if is_script and (found := _CMD_SYNTAX.search(" ".join(words[1:]))):
        raise ForetellError(f"cmd.exe would act on the {found[0]!r} in the arguments of {program}")
    for path, text in connection.files.items():
        path.write_text(text, "utf-8")
    with explained(f"cannot start {program}"):
        agent = subprocess.Popen(words, env=_without_proxy({**os.environ, **variables}))
    # The terminal sends Ctrl-C to the agent too, which decides what it means.
    handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: agent.terminate()}
    usual = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        status = agent.wait()
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _without_proxy(variables: dict[str, str]) -> dict[str, str]:
    """A proxy could not reach this machine's server, and would see every prompt."""
    hosts = ",".join(filter(None, [variables.get("NO_PROXY") or variables.get("no_proxy"), _HOST]))
    return variables | {"NO_PROXY": hosts, "no_proxy": hosts}


def _as_shell(agent: str, connection: Connection, arguments: Sequence[str]) -> str:
    files = (f"printf %s {shlex.quote(text)} > {path}" for path, text in connection.files.items())
    variables = (f"{name}={shlex.quote(value)} \\" for name, value in connection.variables.items())
    return "\n".join([*files, *variables, shlex.join([agent, *connection.arguments, *arguments])])
