"""A real server under a cap on its memory. Set SOAK=1 for the long form, of 100,000 requests."""

import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import Request, urlopen

import pytest

import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

REQUESTS = 100_000 if os.environ.get("SOAK") else 1000
CAP = ("prlimit", f"--as={2 * 10**9}")
# torch alone would pass the cap.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from foretell.cli import main; main()"
FLAGS = ("--threads", "1", "--cache-memory", "1MB", "--client-timeout", "2", "--max-queue", "64")
WORDS = ["the", "tide", "comes", "in", "and", "goes", "out", "twice", "a", "day", "é", "🌊"]
TOOL = {"name": "tides", "parameters": {"properties": {"high": {"type": "boolean"}}}}
MALFORMED = [
    {"prompt": None},
    {"prompt": [-1]},
    {"prompt": [1.5] * 5000},
    {"prompt": "x" * 40_000},
    {"prompt": "x" * 1900},  # past the memory budget
    {"top_p": 7},
    {"n": 999},
    {"model": "x"},
    {"guided_regex": "("},
    {"guided_json": {"$ref": "#"}},
]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tiny.save(tiny.model(max_position_embeddings=2048), tmp_path_factory.mktemp("soak"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free = listener.getsockname()[1]
    flags = ["--model", folder, "--draft", "lookup", "--host", "127.0.0.1", "--port", str(free)]
    command = [*CAP, sys.executable, "-c", WITHOUT_TORCH, "serve", *flags, *FLAGS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy(free), 120)
            assert server.poll() is None
            yield free
        finally:
            server.kill()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def is_healthy(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=10):
        return True
    return False


def gauge(port, name):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        pairs = (line.rsplit(" ", 1) for line in response.read().decode().splitlines())
    return float(dict(pairs)[name])


def send(port, number, stalled):
    """The status, or the way in which this client left."""
    chance = random.Random(number)
    text, kind = " ".join(chance.choices(WORDS, k=6)), chance.random()
    chat = {"messages": [{"role": "user", "content": text}]}
    route, body = chance.choice(
        [
            ("completions", {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
            ("completions", {"prompt": text, "guided_choice": ["high", "low"]}),
            ("chat/completions", chat | ({"tools": [TOOL]} if number % 20 == 0 else {})),
            ("responses", {"input": text}),
            ("messages", chat),
        ]
    )
    body |= {"max_tokens": 3, "temperature": 1, "stream": chance.random() < 0.3}
    if kind < 0.1:
        route, body = "completions", {"prompt": text} | chance.choice(MALFORMED)
    elif kind < 0.15:
        body |= {"stream": kind < 0.14, "max_tokens": 300, "ignore_eos": True}
    elif kind > 0.9995:  # a reply too large for the socket's buffers
        route, body = "completions", {"prompt": "a" * 500, "n": 16, "echo": True, "logprobs": 20}
        body["max_tokens"] = 0
    data = json.dumps(body).encode()
    length = 5 << 20 if 0.15 <= kind < 0.17 else len(data)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Length: {length}"
    message = head.encode() + b"\r\n\r\n" + data
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    if kind > 0.99:  # in its headers, in its body, or before reading
        connection.sendall(message if kind > 0.9995 else message[: chance.choice([20, -5])])
        stalled.append(connection)
        return "stalled"
    with connection:
        connection.sendall(message)
        if 0.14 <= kind < 0.15:
            return "left"
        reply = connection.recv(4096)
        with suppress(ConnectionError):
            while not 0.1 <= kind < 0.14 and (more := connection.recv(1 << 16)):
                reply += more
    return "500 in a stream" if b"the server failed" in reply else reply[9:12].decode()


def test_mixed_and_bad_requests_fail_nothing_and_leave_nothing_behind(port):
    statuses, memory, done = Counter(), [], threading.Event()
    files = gauge(port, "process_open_fds")

    def watch():
        while not done.wait(0.1):
            assert is_healthy(port)

    with ThreadPoolExecutor(9) as pool:
        watcher = pool.submit(watch)
        try:
            for start in range(0, REQUESTS, step := REQUESTS // 4):
                stalled, numbers = [], range(start, start + step)
                statuses.update(pool.map(send, [port] * step, numbers, [stalled] * step))
                # The stalled clients are still connected, so it is the server that must let go.
                wait_until(lambda: gauge(port, "process_open_fds") <= files + 1, 30)
                wait_until(lambda: gauge(port, "foretell_queue_places") == 0, 30)
                memory.append(gauge(port, "process_resident_memory_bytes"))
                for connection in stalled:
                    connection.close()
        finally:
            done.set()
        watcher.result()
    assert set(statuses) == {"200", "400", "404", "413", "503", "left", "stalled"}, statuses
    assert statuses["200"] > 0.8 * REQUESTS
    assert memory[-1] < 1.15 * memory[1]


def test_a_crowd_that_the_budget_cannot_hold_gets_its_solo_texts(port):
    def ask(seed):
        body = {"prompt": tiny.random_tokens(100, seed), "max_tokens": 40, "ignore_eos": True}
        data = json.dumps(body | {"temperature": 1, "seed": seed}).encode()
        url, headers = (
            f"http://127.0.0.1:{port}/v1/completions",
            {"Content-Type": "application/json"},
        )
        with urlopen(Request(url, data, headers)) as response:
            return json.load(response)["choices"][0]["text"]

    before = gauge(port, "foretell_preemptions")
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
    assert gauge(port, "foretell_preemptions") > before
    assert together == [ask(seed) for seed in range(32)]
