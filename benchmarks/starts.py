"""From a server's command to its first token."""

import json
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from urllib.request import Request, urlopen

from benchmarks import models, peers
from benchmarks.page import Table
from benchmarks.worker import chat

QUESTION = "Explain why the sky is blue."
POLL_SECONDS = 0.02


def start(flags: Namespace) -> Iterator[Table]:
    """The wait for a first token: with default flags, with each of --pythons, and the peers'."""
    for model in models.chosen(flags, *models.HEADLINE):
        own = ["-m", "foretell", "serve", "--model", model.arguments["model"]]
        commands = {
            f"Foretell, torch {'installed' if _has_torch(python) else 'absent'}": [python, *own]
            for python in (sys.executable, *flags.pythons)
        }
        for name, (program, *_), _ in peers.named(flags, model):  # other flags only slow a start
            commands[f"{name}, no draft"] = [program, "-m", model.file, "-c", 2048, "-np", 1]
        seconds = defaultdict(list)
        for _ in range(1 + (flags.repeats or 7)):  # the first fills the page cache
            for name, command in commands.items():
                seconds[name].append(_first_token([*command, "--threads", flags.threads]))
        *_, last = times = {name: median(own[1:]) for name, own in seconds.items()}
        rows = [
            {"Model": model.label, "Engine": name, "First token, s": f"{own:.2f}"}
            | {"Over the last": f"{own / times[last]:.2f}x"}
            for name, own in times.items()
        ]
        yield Table("start", rows, "Medians.")


def _has_torch(python: str) -> bool:
    program = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
    return not subprocess.run([python, "-c", program]).returncode


def _first_token(command: Sequence[object]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    body = json.dumps({"messages": chat(QUESTION), "stream": True, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    headers = {"Content-Type": "application/json"}
    words, quiet = [*map(str, command), "--port", str(port)], subprocess.DEVNULL
    begin = time.perf_counter()
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                try:
                    with urlopen(Request(url, body, headers)) as lines:
                        events = (
                            json.loads(line[5:]) for line in lines if line.startswith(b"data:")
                        )
                        deltas = (each["choices"][0]["delta"] for each in events)
                        next(d for d in deltas if d.get("content") or d.get("reasoning_content"))
                        return time.perf_counter() - begin
                except OSError:  # it is not listening yet, or is still loading
                    time.sleep(POLL_SECONDS)
        finally:
            server.kill()
    raise ChildProcessError(f"{words} ended before it answered")
