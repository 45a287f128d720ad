"""`foretell launch`, with a program that stands in for each agent."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from foretell.cli.agents import AGENTS

STAND_IN = """
import json, os, pathlib, re, sys, urllib.request
files = [path for word in sys.argv[1:] if (path := pathlib.Path(word.rpartition("=")[2])).is_file()]
ours = re.compile("FORETELL_API|ANTHROPIC|CLAUDE_CODE_MAX|OPENCODE")
variables = {name: value for name, value in os.environ.items() if ours.match(name)}
told = " ".join([*sys.argv[1:], json.dumps(variables), *(file.read_text() for file in files)])
url = re.search(r"http://127.0.0.1:\\d+", told)[0]
keys = [variables.get("FORETELL_API_KEY"), variables.get("ANTHROPIC_AUTH_TOKEN")]
key = next(filter(None, keys + re.findall('AIDER_OPENAI_API_KEY="(.*?)"', told)))
def post(**body):
    chat = [{"role": "user", "content": "one two three four five six"}]
    data = json.dumps({"messages": chat, "max_tokens": 2, **body}).encode()
    asked = urllib.request.Request(f"{url}/v1/chat/completions", data, {"x-api-key": key})
    return json.load(urllib.request.urlopen(asked))
replies = [post(prompt_cache_key=session) for session in "ab"]
seen = {"told": told, "url": url, "key": key, "words": sys.argv[1:], "reply": replies[1]}
pathlib.Path(__file__).with_name("out").write_text(json.dumps(seen | {"files": [*map(str, files)]}))
sys.exit(7)
"""


@pytest.fixture
def launch(command, no_server, tmp_path, monkeypatch):
    for name in AGENTS:
        (tmp_path / name).write_text(f"#!{sys.executable}{STAND_IN}")
        (tmp_path / name).chmod(0o755)
    (home := tmp_path / "home").mkdir()
    for name in [each for each in os.environ if each.startswith(("ANTHROPIC", "CLAUDE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(agent, *flags, port=no_server):
        ran, out = command("launch", agent, "--port", port, *flags), tmp_path / "out"
        assert not list(home.iterdir())
        return ran, json.loads(out.read_text()) if out.exists() else None

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_it_starts_a_server_and_the_agent_and_leaves_nothing(agent, launch, target):
    ran, seen = launch(agent, "-m", target, "--max-context", 400, "--", "--help", "a b")
    assert (ran.status, seen["words"][-2:]) == (7, ["--help", "a b"])
    assert seen["reply"]["model"] == Path(target).name
    assert Path(target).name in seen["told"]
    assert ("300" if agent == "aider" else "400") in seen["told"]
    assert seen["reply"]["usage"]["prompt_tokens_details"]["cached_tokens"] > 20
    assert seen["key"] not in " ".join(seen["words"])
    assert not any(map(os.path.exists, seen["files"]))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(seen["url"].rpartition(":")[2])))


def test_it_uses_a_running_server_that_has_the_model_and_leaves_it_running(launch, start, target):
    server = start(api_key="secret")
    port = server.url.rpartition(":")[2]
    _, seen = launch("codex", "--api-key", "secret", port=port)
    assert (seen["url"], "model_context_window=512" in seen["words"]) == (server.url, True)
    assert launch("codex", "--api-key", "secret", "-m", target, port=port)[1]["url"] != server.url
    assert server.client.models.list().data


@pytest.mark.parametrize("agent", AGENTS)
def test_what_it_prints_connects_the_agent_from_a_shell(agent, launch, start, tmp_path):
    server = start()
    ran, seen = launch(agent, "--print", "--", "$(touch x)", port=server.url.rpartition(":")[2])
    assert (ran.status, seen) == (0, None)
    assert subprocess.run(["/bin/sh", "-c", ran.out], cwd=tmp_path).returncode == 7
    seen = json.loads((tmp_path / "out").read_text())
    assert (seen["url"], seen["words"][-1]) == (server.url, "$(touch x)")


def test_an_agent_that_is_unknown_or_missing_is_refused_before_any_model_loads(launch, tmp_path):
    (tmp_path / "aider").unlink()
    assert "not installed" in launch("aider", "-m", "/no/such")[0].err
    assert "one of codex, claude" in launch("vim")[0].err


@pytest.mark.parametrize("argument", ["a&b", "%PATH%", "a\nb", "a|b"])
def test_a_windows_script_gets_no_argument_that_cmd_would_act_on(
    argument, launch, start, tmp_path, monkeypatch
):
    script = (tmp_path / "codex").rename(tmp_path / "codex.CMD")
    monkeypatch.setattr("shutil.which", lambda _: str(script))
    port = start().url.rpartition(":")[2]
    ran, seen = launch("codex", "--", argument, port=port)
    assert (ran.status, seen, "cmd.exe would act on" in ran.err) == (1, None, True)
    assert launch("codex", "--", "a b", port=port)[1]["words"][-1] == "a b"
