import socket
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import openai
import pytest

from foretell import DraftModel, Lookup
from foretell.api.llm import load_models
from foretell.api.runtime import Runtime, Sharing
from foretell.server.app import create_app
from foretell.server.listener import new_server
from foretell.server.settings import Settings


@pytest.fixture
def start(target, draft):
    """Starts real servers on loopback, which stop with the test."""
    with ExitStack() as stack:

        def serve(model=target, drafters=None, sharing=None, runtime=None, **settings):
            drafters = drafters or [DraftModel(draft, gamma=3), Lookup(1, 3)]
            sharing = sharing or Sharing(cache_bytes=1 << 26)
            runtime = runtime or Runtime(load_models(model, device="cpu"), drafters, None, sharing)
            stack.enter_context(closing(runtime.scheduler))
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            chosen = Settings("tiny", **settings)
            server = new_server(create_app(runtime, chosen), chosen)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            client = openai.OpenAI(
                base_url=f"{url}/v1", api_key=settings.get("api_key", "none"), max_retries=0
            )
            return SimpleNamespace(url=url, client=stack.enter_context(client), runtime=runtime)

        yield serve


@pytest.fixture
def client(start):
    return start().client
