"""`foretell serve`."""

import ipaddress
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from typing import Annotated, Literal

from typer import Option

from foretell.cli.flags import DiskFlags, DraftFlag, MaxBatchFlag, ModelFlags, RayFlags
from foretell.cli.serve_all import AllFlags
from foretell.cli.terminal import log_notes, note
from foretell.cluster.replicas import serve_replicas
from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.server.hosts import ANY_HOST, host_name
from foretell.server.settings import GRACE_SECONDS, Settings
from foretell.settings.options import Options
from foretell.settings.spec import EngineConfig


def serve(
    target: ModelFlags,
    spreading: RayFlags,
    disk: DiskFlags,
    every: AllFlags,
    draft: DraftFlag = "auto",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="What clients call the model.")] = None,
    api_key: Annotated[str | None, Option(envvar="FORETELL_API_KEY", help="Require it.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin; repeatable.")] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name that clients or a proxy use for it; repeatable.")
    ] = None,
    max_batch: MaxBatchFlag = EngineConfig.max_batch,
    max_queue: Annotated[int, Option(min=1, help="Running and waiting.")] = Settings.max_queue,
    prefix_cache_mb: Annotated[int | None, Option(min=0, help="A cap for each model.")] = None,
    share: Annotated[
        bool | None, Option(help="Reuse a client's prefixes and outputs. On for loopback.")
    ] = None,
    client_timeout: Annotated[
        float, Option(min=0.1, help="Seconds that a client may stall.")
    ] = Settings.client_timeout,
    think: Annotated[bool | None, Option(help="Reason first, unless a request says.")] = None,
    reasoning: Annotated[
        Literal["separate", "inline"], Option(help="inline keeps it in the content.")
    ] = "separate",
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    if api_key == "":
        raise ForetellError("--api-key is empty")
    allowed = list(map(_allowed_host, allow_host or ()))
    every.check(target, draft, {"--ray": spreading.ray, "--served-model-name": served_model_name})
    cluster, target = spreading.place(target)
    with explained(f"cannot listen on {host}, port {port}"):  # before the wait for a model
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # Ray's proxy takes the port, and may have it already.
        listener = socket.create_server((host, 0 if cluster else port), family=family)
    with listener:
        address, port = listener.getsockname()[0], port or listener.getsockname()[1]
        is_local = ipaddress.ip_address(address).is_loopback
        if not is_local and not api_key:
            note("Anyone who can reach this port can use the model; --api-key prevents that")
        config = disk.config | {
            "max_batch": max_batch,
            "prefix_bytes": prefix_cache_mb and prefix_cache_mb << 20,
            "across_requests": is_local if share is None else share,
        }
        load = target.loader(draft, late_drafts=True, **config)
        name = served_model_name or target.spec.model
        defaults = Options() if think is None else Options(think=think)
        origins, inline = tuple(allow_origin or ()), reasoning == "inline"
        # On another address, it cannot know the names by which it is reached.
        hosts = (host.lower(), *allowed) if is_local or allowed else (ANY_HOST,)
        settings = Settings(
            name, api_key, origins, max_queue, client_timeout, defaults, inline, hosts
        )

        def announce() -> None:
            authority = f"[{address}]" if ":" in address else address
            url, what = f"http://{authority}:{port}", "every model" if every.all else name
            note(f"Serving {what} at {url}/v1")
            note(f"To chat, open {url}")

        def build_app() -> object:
            from foretell.server.app import create_app

            log_notes()
            return create_app(load(), settings)

        if cluster:
            listener.close()
            serve_replicas(cluster, build_app, (address, port), max_queue, GRACE_SECONDS, announce)
            return
        with ExitStack() as stack:
            with _importing("foretell.server.app", "foretell.server.listener"):
                loaded = None if every.all else stack.enter_context(closing(load()))
            from foretell.server.app import create_app
            from foretell.server.listener import new_server

            app = create_app(loaded or every.offers(stack, target, draft, config), settings)
            announce()
            new_server(app, settings).run([listener])


@contextmanager
def _importing(*modules: str) -> Iterator[None]:
    """Imports them meanwhile. Loading needs the GIL for a moment after each matrix, and must not
    wait its usual 5 ms for it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(usual / 25)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.map(import_module, modules)
            yield
    finally:
        sys.setswitchinterval(usual)


def _allowed_host(given: str) -> str:
    if name := ANY_HOST if given == ANY_HOST else host_name(given):
        return name
    raise checks.refusal("--allow-host", "a name such as llm.example.org, with no scheme", given)
