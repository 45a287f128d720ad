"""The commands as processes, on any system. They need only Foretell and pytest, so a wheel can be
tested with `--noconftest`. The variable MODEL names a model to use in place of the tiny one."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

MODEL = os.environ.get("MODEL") or str(Path(__file__).parents[1] / "promises/stored/model")
FORETELL = [sys.executable, "-m", "foretell"]
PROMPT = "Repeat: café 東京 one two three, one two three, one two three, one two"
GREEDY = ["--model", MODEL, "--temperature", "0", "--max-tokens", "32"]


def foretell(*words, stdin=b""):
    ran = subprocess.run([*FORETELL, *words], input=stdin, capture_output=True, timeout=600)
    assert ran.returncode == 0, ran.stderr.decode()
    return ran.stdout


@contextmanager
def started(*words):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*FORETELL, *words], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def plain():
    return json.loads(foretell("run", *GREEDY, "--draft", "none", "--json", PROMPT))["text"]


def test_a_drafted_answer_to_a_piped_prompt_is_the_plain_one(plain):
    printed = foretell("run", *GREEDY, "--draft", MODEL, stdin=PROMPT.encode())
    assert plain.strip()
    assert printed.decode().strip() == plain.strip()


def test_the_server_gives_the_same_answer(plain):
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 32}
    with started("serve", "--model", MODEL, "--port", "0") as server:
        url = next(found[0] for line in server.stdout if (found := re.search(rb"http\S+\d", line)))
        request = urllib.request.Request(
            url.decode().removesuffix("/v1") + "/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            assert json.load(reply)["choices"][0]["message"]["content"].strip() == plain.strip()


def test_a_killed_batch_resumes_and_retries(plain, tmp_path):
    output, count = tmp_path / "answers.jsonl", 24 if "MODEL" in os.environ else 600
    prompts = tmp_path / "prompts.txt"
    prompts.write_text(f"{PROMPT}\n" * count, "utf-8")
    job = ["batch", str(prompts), "-o", str(output), *GREEDY]
    with started(*job) as process:
        while not (output.exists() and output.read_bytes().count(b"\n") > 1):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
    first, *rest = output.read_bytes().splitlines(keepends=True)
    assert len(rest) < count - 1
    failed = json.loads(first) | {"error": "out of memory", "retry": True}
    output.write_bytes(b"".join([json.dumps(failed).encode(), b"\n", *rest]))

    foretell(*job)
    rows = list(map(json.loads, output.read_bytes().splitlines()))
    assert sorted(row["line"] for row in rows) == list(range(1, count + 1))
    assert {row["text"] for row in rows} == {plain}


def test_one_job_at_a_time_writes_an_output(tmp_path):
    from foretell.batch.layouts import JsonLines, Stamp
    from foretell.batch.output import Output
    from foretell.core.errors import ForetellError

    path, layout = tmp_path / "answers.jsonl", JsonLines([Stamp(2, "job")])
    first = Output(path, layout)
    with pytest.raises(ForetellError, match="another job"):
        Output(path, layout)
    first.close()
    Output(path, layout).close()


def test_doctor_names_the_kernels():
    assert json.loads(foretell("doctor", "--json"))["instruction sets"].endswith("portable")


def test_it_carries_the_notices_of_what_is_linked_in():
    notices = {file.name: file for file in metadata.files("foretell") if "licenses" in file.parts}
    assert "Wenzel Jakob" in notices["nanobind"].read_text()
    assert "MIT License" in notices["robin-map"].read_text()
