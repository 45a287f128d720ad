"""Engines under test, each in its own process. Linux only: memory is read from /proc."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.request import Request, urlopen

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNPAIRED = "HuggingFaceTB/SmolLM3-3B"  # it has no small sibling
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
THREADS = 2


class Answer(NamedTuple):
    tokens: list[int]
    first_seconds: float
    seconds: float


class Engine:
    process: subprocess.Popen[str]

    def run(self, prompt: list[int], count: int, options: Mapping[str, Any]) -> Answer:
        raise NotImplementedError

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        self.process.wait()


class Worker(Engine):
    def __init__(
        self,
        kind: str,
        python: Path | str = sys.executable,
        environment: Mapping[str, str] | None = None,
        script: Path = Path(__file__).with_name("worker.py"),  # noqa: B008
        **settings: Any,
    ) -> None:
        self.process = subprocess.Popen(
            [python, script, kind, json.dumps({"threads": THREADS, **settings})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OPENVINO_TELEMETRY_OPTOUT": "1", **(environment or {})},
        )

    def run(self, prompt: list[int], count: int, options: Mapping[str, Any]) -> Answer:
        print(json.dumps([prompt, count, options]), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return Answer(*answer)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server(Engine):
    """A command that serves HTTP on loopback, given --port."""

    def __init__(self, command: Sequence[object]) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        while self.process.poll() is None:
            try:
                urlopen(f"{self.url}/health").close()
                return
            except OSError:
                time.sleep(0.2)
        raise RuntimeError(f"{command} ended before it served")

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        return urlopen(Request(self.url + route, json.dumps(body).encode(), headers))

    def gauges(self) -> dict[str, float]:
        lines = urlopen(f"{self.url}/metrics").read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("foretell_"): float(value) for name, value in pairs}


def serve_command(model: object, *flags: object) -> list[object]:
    return [sys.executable, "-m", "foretell", "serve", "--model", model, *flags]


class LlamaServer(Server):
    """llama.cpp's server or, given its `command`, any program that takes its flags and requests."""

    def __init__(
        self,
        peers: Path,
        kind: str,
        flags: str = "",
        slots: int = 1,
        context: int = 2048,
        model: str = "target",
        command: str | None = None,
    ) -> None:
        # On a CPU, llama.cpp's flash attention halves its decode speed at 5,000 tokens.
        own = [peers / "llama.cpp/build/bin/llama-server", "--flash-attn", "off"]
        words = [*(shlex.split(command) if command else own), "-m", peers / f"{model}-{kind}.gguf"]
        words += ["-t", THREADS, "-c", context * slots, "-np", slots, "--cache-ram", 0]
        if re.search(r"--spec-type \S*draft", flags):
            words += ["-md", peers / "draft-Q8_0.gguf"]
        super().__init__([*words, *flags.split()])

    def run(self, prompt: list[int], count: int, options: Mapping[str, Any]) -> Answer:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "top_k": 1}
        with self.post("/completion", body | {"cache_prompt": False, "return_tokens": True}) as got:
            answer = json.load(got)
        first, rest = (answer["timings"][key] / 1000 for key in ("prompt_ms", "predicted_ms"))
        # A fork may return no ids. Only their number, and whether two texts are equal, are used.
        tokens = (
            answer.get("tokens") or [hash(answer["content"])] * answer["timings"]["predicted_n"]
        )
        return Answer(tokens, first, first + rest)
