import http.client
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import openai
import pytest

from foretell.backends.native.model import NativeModel
from foretell.server.settings import MOST_BODY_BYTES

JSON = {"Content-Type": "application/json"}
ENDLESS = {"prompt": "a", "ignore_eos": True}
CHAT = [{"role": "user", "content": "a"}]


def send(url, body, route="/v1/completions", method="POST", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request(
        method, route, json.dumps(body) if isinstance(body, dict) else body, JSON | headers
    )
    return connection


def fetch(*arguments, **headers):
    with closing(send(*arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def gate(monkeypatch):
    """Every pass waits for it to be set."""
    opened, forward = threading.Event(), NativeModel.forward
    opened.passes = []

    def held(model, steps):
        opened.passes.append(model)
        assert opened.wait(30)
        return forward(model, steps)

    monkeypatch.setattr(NativeModel, "forward", held)
    return opened


def test_bad_input_gets_a_400_in_openais_shape(start):
    url = start().url
    schema = {"type": "json_schema", "json_schema": {"schema": {"description": "x" * 70_000}}}
    for body, named in [
        ("{", "JSON"),
        (b"\xff", "body"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [9999]}, "token id"),
        ({"prompt": "\ud800"}, "Unicode"),
        ({"prompt": "x" * 600}, "maximum context length is 512"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 33}, "n:"),
        ({"prompt": ["a"] * 17, "n": 2}, "at most 32"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": "a" * 257}, "stop"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": schema}, "65536"),
        ({"response_format": schema | {"json_schema": {"schema": {"type": "x"}}}}, "schema"),
        ({"messages": CHAT, "tool_choice": "required"}, "tool_choice"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "cannot replace"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
    ]:
        is_json = isinstance(body, dict)
        route = "/v1/chat/completions" if is_json and "messages" in body else "/v1/completions"
        status, text, _ = fetch(url, {"prompt": "a"} | body if is_json else body, route)
        assert (status, named in json.loads(text)["error"]["message"]) == (400, True), text


def test_the_api_key(start):
    server = start(api_key="secret")
    assert server.client.models.list().data
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secreT").models.list()
    statuses = [fetch(server.url, None, route, "GET")[0] for route in ("/metrics", "/health")]
    assert statuses == [401, 200]


def test_web_pages_are_refused_unless_allowed(start):
    body, page = {"prompt": "a", "max_tokens": 1}, "http://localhost:3000"
    assert fetch(start().url, body, Origin=page)[0] == 403
    url = start(origins=(page,)).url
    status, _, headers = fetch(url, body, Origin=page)
    assert (status, headers["access-control-allow-origin"]) == (200, page)
    assert fetch(url, body, Origin="http://localhost:4000")[0] == 403


def test_a_large_body_with_a_stated_length_or_none(start):
    url = start().url
    assert fetch(url, None, **{"Content-Length": str(MOST_BODY_BYTES + 1)})[0] == 413
    assert fetch(url, iter([b" " * MOST_BODY_BYTES, b"{}"]))[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_client_that_leaves_it(start, gate, stream):
    server = start(max_queue=1)
    scheduler = server.runtime.scheduler
    leaving = send(server.url, ENDLESS | {"stream": stream})
    wait_until(lambda: gate.passes)
    status, _, headers = fetch(server.url, ENDLESS)
    assert (status, headers["retry-after"]) == (429, "1")
    leaving.close()
    wait_until(lambda: scheduler._jobs[0].cancelled)
    gate.set()
    wait_until(lambda: not len(scheduler) and not scheduler.loop.caches_held)
    assert gate.passes.count(server.runtime.models.target) == 1


def test_a_client_that_stops_reading_holds_up_nobody(start):
    server = start()
    with closing(send(server.url, ENDLESS | {"stream": True, "n": 16, "logprobs": 20})) as stalled:
        stalled.getresponse()
        assert fetch(server.url, {"prompt": "b", "max_tokens": 5})[0] == 200
        wait_until(lambda: not len(server.runtime.scheduler))


def test_metrics_count_tokens(start):
    url = start().url
    fetch(url, ENDLESS | {"max_tokens": 7})
    lines = fetch(url, None, "/metrics", "GET")[1].splitlines()
    assert {"foretell_new_tokens_total 7.0", "foretell_caches_held 0.0"} <= set(lines)


def test_the_command_lets_a_running_request_finish_after_sigterm(target):
    command = [
        sys.executable,
        "-m",
        "foretell",
        "serve",
        "-m",
        target,
        "--port",
        "0",
        "--draft",
        "none",
    ]
    with subprocess.Popen(
        [*command, "--served-model-name", "alias"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stderr.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            with closing(
                send(url, ENDLESS | {"model": "alias", "stream": True, "n": 8})
            ) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGTERM)
                text = response.read().decode()
            assert text.count('"finish_reason": "length"') == 8
            assert process.wait(30) in (0, -signal.SIGTERM)
        finally:
            process.kill()
