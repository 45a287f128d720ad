import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import openai
import pytest
from pydantic import ValidationError

from foretell.backends.native.model import NativeModel
from foretell.server.completions import CompletionBody
from foretell.server.settings import MOST_BODY_BYTES
from foretell.settings.spec import EngineConfig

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

    def held(model, steps, taps=()):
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
    scheduler = server.model.engine.scheduler
    leaving = send(server.url, ENDLESS | {"stream": stream})
    wait_until(lambda: gate.passes)
    status, _, headers = fetch(server.url, ENDLESS)
    assert (status, headers["retry-after"]) == (429, "1")
    leaving.close()
    wait_until(lambda: server.model.queue.jobs[0].cancelled)
    gate.set()
    wait_until(lambda: not len(scheduler) and not len(server.model.queue.loop.caches))
    assert gate.passes.count(server.model.target.model) == 1


def connect(url, data):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", int(url.rpartition(":")[2])))
    connection.sendall(data)
    return connection


def posting(body):
    data = json.dumps(body).encode()
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        % len(data)
        + data
    )


def gauge(url, name):
    lines = fetch(url, None, "/metrics", "GET")[1].splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"foretell_{name} "))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_holds_only_its_place_until_the_timeout(start, stream, caplog):
    caplog.set_level("INFO", "foretell")
    url = start(max_queue=33, client_timeout=1.5).url
    huge = {"prompt": "a" * 490, "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}
    with connect(url, posting(huge | {"stream": stream})) as stalled:
        assert stalled.recv(12).endswith(b"200")
        assert fetch(url, {"prompt": "b", "n": 2})[0] == 429
        assert fetch(url, {"prompt": "b", "max_tokens": 5})[0] == 200
        wait_until(lambda: not gauge(url, "queue_places"))
    wait_until(lambda: "status=408" in caplog.text)


def test_requests_that_never_finish_are_ended(start):
    url = start(client_timeout=0.2).url
    with connect(url, posting(ENDLESS)[:-3]) as body, connect(url, b"POST /v1/c") as headers:
        assert body.recv(12).endswith(b"408")
        assert headers.recv(12) == b""


def test_a_long_invalid_list_makes_one_error():
    for fields in ({"prompt": [1.5] * 1000}, {"prompt": "a", "logit_bias": {"a": [], "b": []}}):
        with pytest.raises(ValidationError) as refused:
            CompletionBody.model_validate(fields)
        assert refused.value.error_count() <= (4 if len(fields) == 1 else 1)


def test_a_lack_of_memory_and_a_dead_engine_are_503(start):
    server = start(config=EngineConfig(cache_memory="100KB"))
    status, text, _ = fetch(server.url, {"prompt": "a" * 300})
    assert (status, "cache_memory is 0.1 MB" in text) == (503, True)
    assert gauge(server.url, "cache_memory_limit_bytes") == 100_000
    server.model.queue.loop.run_round = sys.exit
    assert fetch(server.url, {"prompt": "a"})[0] == 503
    assert fetch(server.url, None, "/health", "GET")[0] == 503


def test_each_request_has_a_line_in_the_log_without_its_text(start, caplog):
    url = start().url
    caplog.set_level("INFO", "foretell")
    _, text, headers = fetch(url, {"prompt": "secret", "max_tokens": 7, "ignore_eos": True})
    fetch(url, {"prompt": ["secret", 1]})
    fetch(url, {}, "/secret")
    wait_until(lambda: len(caplog.messages) == 3)
    assert json.loads(text)["id"] == f"cmpl-{headers['x-request-id']}"
    (line,) = (line for line in caplog.messages if headers["x-request-id"] in line)
    assert all(part in line for part in ("status=200", "new_tokens=7", "tokens_per_pass="))
    assert "secret" not in caplog.text


def test_a_slow_prompt_logs_its_progress(start, caplog, monkeypatch):
    monkeypatch.setattr("foretell.engine.round._QUIET_SECONDS", 0)
    url = start().url
    caplog.set_level("INFO", "foretell")
    fetch(url, {"prompt": "a" * 400, "max_tokens": 1})
    assert " of 401 tokens, 0:0" in caplog.text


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
