import io
import logging
import os
import shutil
import socket
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import openai
import pytest
import transformers

import foretell
from foretell import DraftModel, Lookup
from foretell.cli import main
from foretell.runtime.engine import Engine
from foretell.server.app import create_app
from foretell.server.listener import new_server
from foretell.server.settings import Settings
from foretell.settings.spec import EngineConfig, ModelSpec

import fakes
import hubs
import tiny

pytest_plugins = ["instruction_sets", "published"]

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def reference():
    """The transformers model that `target` holds."""
    return tiny.model()


@pytest.fixture(scope="session")
def target(reference, tmp_path_factory):
    return tiny.save(reference, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(reference, tmp_path_factory):
    return tiny.save(tiny.blurred(reference), tmp_path_factory.mktemp("draft"))


@pytest.fixture(autouse=True)
def simulated_clock(request, monkeypatch):
    """Tests of the loop run on the fake models' time, so the policy decides alike on every run."""
    if request.path.parent.name in ("engine", "drafters"):
        monkeypatch.setattr(time, "perf_counter", lambda: fakes.CLOCK.now)


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's own caches."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def llm(target):
    with foretell.load(target, draft=None, device="cpu") as loaded:
        yield loaded


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["foretell", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main()
        return Ran(exit.value.code or 0, *capsys.readouterr())

    yield run
    logging.getLogger("foretell").setLevel(logging.NOTSET)


@pytest.fixture
def start(target, draft):
    """Starts real servers on loopback, which stop with the test."""
    with ExitStack() as stack:

        def serve(model=target, drafters=None, config=None, loaded=None, **settings):
            drafters = drafters or [DraftModel(draft, gamma=3), Lookup(1, 3)]
            config = config or EngineConfig(prefix_bytes=1 << 26)
            loaded = loaded or Engine(config).load(ModelSpec(model, draft=drafters, device="cpu"))
            stack.enter_context(loaded.engine)  # `loaded` may also be what a server offers
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            chosen = Settings("tiny", **settings)
            server = new_server(create_app(loaded, chosen), chosen)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            client = openai.OpenAI(
                base_url=f"{url}/v1", api_key=settings.get("api_key", "none"), max_retries=0
            )
            return SimpleNamespace(url=url, client=stack.enter_context(client), model=loaded)

        yield serve


@pytest.fixture
def hub(target, tmp_path, monkeypatch):
    """It serves a copy of `target` as every repository."""
    folder = Path(shutil.copytree(target, tmp_path / "repository"))
    yield from hubs.serve(folder, tmp_path / "home", monkeypatch)


@pytest.fixture
def no_server():
    """A port of this test's own, on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture
def client(start):
    return start().client


@pytest.fixture
def gpu():
    """The best adapter. Where a test may not be skipped, as in CI, set NEEDS_GPU."""
    from foretell.backends.gpu.device import best_device

    try:
        return best_device()
    except foretell.ForetellError as error:
        if os.environ.get("NEEDS_GPU"):
            raise
        pytest.skip(str(error))
