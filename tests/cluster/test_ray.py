"""A real Ray cluster on loopback, which talks to nothing else."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
import pytest

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "hi"}]
SEEDED = {"max_tokens": 20, "temperature": 1, "seed": 3}
HEAD = """
import sys, ray
started = ray.init(
    "local", num_cpus=2, include_dashboard=False, object_store_memory=2**27, _temp_dir=sys.argv[1]
)
print(started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
# Each replica opens a gRPC port on every interface, and Ray has no setting for that.
LOOPBACK_ONLY = """
from grpc.aio._server import Server
listen = Server.add_insecure_port
Server.add_insecure_port = lambda self, at: listen(self, at.replace("[::]", "127.0.0.1"))
"""


@pytest.fixture(scope="module")
def cluster():
    """The cluster ends when its standard input closes, so it cannot outlive the tests."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short: it holds Unix sockets
        # Without this file Ray asks cloud metadata addresses where it runs, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(home, "sitecustomize.py").write_text(LOOPBACK_ONLY)
        environment = os.environ | {
            "PYTHONPATH": home,
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback only
        }

        def start(*arguments, **pipes):
            command = [sys.executable, *map(str, arguments)]
            return subprocess.Popen(command, env=environment, text=True, **pipes)

        with start("-c", HEAD, home, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            flags = ["--ray", address, "--replicas", 2, "--threads", 1]
            yield (
                head,
                lambda *arguments, **pipes: start("-m", "foretell", *arguments, *flags, **pipes),
            )


def test_a_batch_gives_the_librarys_text(cluster, llm, target, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "\n".join(["{oops", *(f'{{"prompt": "{n}"}}' for n in range(2, 8))])
    )
    flags = ["-o", tmp_path / "out.jsonl", "-m", target, "--raw", "--max-tokens", 6]
    assert cluster[1]("batch", tmp_path / "in.jsonl", *flags).wait(300) == 0
    rows = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda r: r["line"]
    )
    assert "error" in rows[0]
    assert [row["text"] for row in rows[1:]] == [
        llm.generate(str(n), max_tokens=6).text for n in range(2, 8)
    ]


def test_two_replicas_give_one_text_and_outlive_the_loss_of_one(cluster, llm, target):
    head, foretell = cluster
    expected = llm.generate(CHAT, **SEEDED).text
    flags = ("-m", target, "--port", 0, "--allow-host", "proxy.example")
    with foretell("serve", *flags, stderr=subprocess.PIPE) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=3)

            def text():
                chunks = client.chat.completions.create(
                    model=target, messages=CHAT, stream=True, **SEEDED
                )
                return "".join(chunk.choices[0].delta.content for chunk in chunks)

            assert {text() for _ in range(8)} == {expected}
            with pytest.raises(openai.PermissionDeniedError, match="--allow-host"):
                client.models.list(extra_headers={"Host": "rebound.example"})
            assert client.models.list(extra_headers={"Host": "proxy.example"}).data

            def cached(key):
                create = client.with_options(api_key=key).completions.create
                usage = create(model=target, prompt="a" * 99, max_tokens=1).usage
                return usage.prompt_tokens_details.cached_tokens

            assert max([cached("one") for _ in range(8)]) > 90
            assert {cached(key) for key in "abcd"} == {0}
            processes = psutil.Process(head.pid).children(recursive=True)
            sockets = (socket for each in processes for socket in each.net_connections("tcp"))
            assert all(socket.laddr.ip.endswith(("127.0.0.1", "::1")) for socket in sockets)
            elsewhere = foretell("serve", "-m", target, "--port", 0, stderr=subprocess.PIPE)
            assert "already running at 127.0.0.1" in elsewhere.communicate(timeout=120)[1]
            victim, _ = (p for p in processes if p.name().startswith("ray::ServeRepl"))
            victim.kill()
            time.sleep(0.5)
            assert {text() for _ in range(8)} == {expected}
            server.send_signal(signal.SIGTERM)
            assert server.wait(120) == 0
        finally:
            server.kill()
