"""Engines under test, each in a process of its own. Linux only: memory is read from /proc."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.request import Request, urlopen

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Case(NamedTuple):
    task: str
    text: str  # a user's message
    tokens: Sequence[int] = ()  # that message in the chat template, for a peer
    temperature: float = 0  # for Foretell alone


class Answer(NamedTuple):
    output: Any  # tokens or text, which are only compared
    read: int  # tokens of prompt that no cache held
    prefill_seconds: float  # until the first token
    decoded: int  # tokens after that
    decode_seconds: float
    tokens_per_pass: float | None = None

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds


class Engine:
    process: subprocess.Popen[str]

    def answer(self, case: Case, count: int) -> Answer:
        """Up to `count` greedy tokens."""
        raise NotImplementedError

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def close(self) -> None:
        with self.process:  # closes its pipes, and waits
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Foretell(Engine):
    """The version that `python` has installed, with these arguments for `foretell.load`."""

    def __init__(self, python: str = sys.executable, **arguments: Any) -> None:
        command = [python, "-P", Path(__file__).with_name("worker.py"), json.dumps(arguments)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.drafters: str = self.call("drafters")  # so it loads with nothing else running

    def call(self, method: str, *arguments: object) -> Any:
        """Runs a method of `worker.Worker`."""
        print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"Foretell's process ended with status {self.process.wait()}")
        return json.loads(line)

    def answer(self, case: Case, count: int) -> Answer:
        return Answer(**self.call("answer", case.text, count, case.temperature))

    def rendered(self, case: Case) -> Case:
        """As a peer takes it."""
        return case._replace(tokens=self.call("render", case.text))


class Restarted(Engine):
    """A process that holds memory only while it answers. Its start is not timed."""

    def __init__(self, start: Callable[[], Engine]) -> None:
        self._start, self._peak = start, 0

    def answer(self, case: Case, count: int) -> Answer:
        with self._start() as engine:
            answer = engine.answer(case, count)
            self._peak = max(self._peak, engine.peak_bytes())
        return answer

    def peak_bytes(self) -> int:
        return self._peak


class LlamaServer(Engine):
    """llama.cpp's server, or any program that takes its flags and requests."""

    def __init__(self, command: Sequence[object]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log, text=True)
            try:
                self._wait_until_healthy()
            except BaseException as error:
                self.close()
                log.seek(0)
                error.add_note(log.read()[-1000:])
                raise

    def _wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            try:
                return urlopen(f"{self._url}/health").close()
            except OSError:
                time.sleep(0.2)
        raise ChildProcessError(f"{self.process.args} ended before it served")

    def answer(self, case: Case, count: int) -> Answer:
        # As in Foretell, the last request's cache serves the start of the template.
        body = {"prompt": case.tokens, "n_predict": count, "cache_prompt": True}
        data = json.dumps(body | {"temperature": 0, "top_k": 1}).encode()
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{self._url}/completion", data, headers)) as response:
            reply = json.load(response)
        timings = reply["timings"]
        return Answer(
            reply["content"],  # not every fork returns token ids
            timings["prompt_n"],
            timings["prompt_ms"] / 1000,
            timings["predicted_n"] - 1,
            timings["predicted_ms"] / 1000,
        )
