import json
import os
import resource
import sys

import pytest

from foretell.api import LLM
from foretell.cli.transcript import Transcript
from foretell.core.errors import ForetellError

from terminals import Terminal

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from foretell.cli import main; main()"


@pytest.fixture
def chat(command, target, monkeypatch):
    """Runs a piped chat. Returns how it ran, and the prompt and options of each turn."""
    turns, stream = [], LLM.stream

    def spy(llm, prompt, **options):
        pieces = stream(llm, prompt, **options)
        turns.append((prompt, options))
        return pieces

    monkeypatch.setattr(LLM, "stream", spy)

    def run(*lines, flags=()):
        turns.clear()
        piped = "\n".join(lines).encode(errors="surrogateescape")
        return command("chat", "-m", target, "--max-tokens", 6, *flags, stdin=piped), list(turns)

    return run


def said(prompt, role="user"):
    return [message["content"] for message in prompt if message["role"] == role]


def test_it_reuses_its_cache_and_survives_a_bad_turn(chat, llm):
    ran, turns = chat(
        "\ufeffhi", "x" * 600, "\udcff", "more", "/stats", "/clear", "/usr/bin", "/exit", "never"
    )
    assert [said(prompt) for prompt, _ in turns] == [["hi"], ["hi", "more"], ["/usr/bin"]]
    assert said(turns[1][0], "assistant") == [llm.generate(turns[0][0], max_tokens=6).text]
    assert " 0 of them cached" not in ran.err
    assert "of them cached" in ran.err
    assert (ran.status, ran.err.count("maximum context length")) == (1, 1)
    assert "not valid Unicode" in ran.err


def test_a_full_context_drops_nothing_unasked(chat):
    ran, turns = chat(*"abcdefgh", flags=["--max-context", 160])
    assert [said(prompt)[0] for prompt, _ in turns] == ["a"] * len(turns)
    assert (ran.status, ran.err.count("/trim lets the oldest turns go")) == (1, 8 - len(turns))


def test_trim_drops_the_oldest_turns_and_keeps_the_system_prompt(chat):
    ran, turns = chat("/trim", *"abcdefgh", flags=["--max-context", 160, "--system", "s"])
    assert [said(prompt)[-1] for prompt, _ in turns] == list("abcdefgh")
    assert said(turns[-1][0])[0] != "a"
    assert said(turns[-1][0], "system") == ["s"]
    assert 0 < ran.err.count("The context is full") < 5


def test_commands(chat, tmp_path):
    saved, other = tmp_path / "my chat.json", tmp_path / "notes"
    other.write_text("mine")
    ran, turns = chat(
        "/retry", "/system s", "/think 9", "a", "/retry", f"/save {saved}", f"/save {other}"
    )
    assert (
        turns[0][0]
        == turns[1][0]
        == [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    )
    assert (turns[1][1]["think"], turns[1][1]["temperature"]) == (9, 0.7)
    assert ("no turn" in ran.err, other.read_text()) == (True, "mine")
    stored = json.loads(saved.read_text())["messages"]
    ran, turns = chat(f"/load '{saved}'", f"/load {other}", "b")
    assert (turns[0][0][:-1], len(stored), "not a saved chat" in ran.err) == (stored, 3, True)


def test_saving_replaces_only_the_same_conversation(chat, tmp_path):
    path = tmp_path / "chat.json"
    save, load = f"/save {path}", f"/load {path}"
    for lines, is_refused, kept in (
        (["a", save, "/retry", "/system s", save, "/system", save], False, ["a"]),
        ([save], True, ["a"]),
        (["b", save], True, ["a"]),
        ([load, "/clear", "b", save], True, ["a"]),
        ([load, "/retry", "b", save], False, ["a", "b"]),
    ):
        ran, _ = chat(*lines)
        assert ("another conversation" in ran.err, ran.status) == (is_refused, is_refused)
        assert said(json.loads(path.read_text())["messages"]) == kept


def test_saving_keeps_a_files_mode_and_links(tmp_path):
    real, soft, hard = (tmp_path / name for name in ("real", "soft", "hard"))
    transcript = Transcript("a long system prompt")
    transcript.save(real)
    real.chmod(0o640)
    soft.symlink_to(real)
    hard.hardlink_to(real)
    transcript.system = "short"
    transcript.save(soft)
    assert (soft.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert Transcript.load(hard).system == "short"
    assert sorted(os.listdir(tmp_path)) == ["hard", "real", "soft"]


def test_a_full_disk_leaves_the_saved_chat_as_it_was(tmp_path):
    transcript = Transcript("s")
    transcript.save(tmp_path / "chat")
    transcript.system = "x" * 5000
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(ForetellError, match="cannot write"):
            transcript.save(tmp_path / "chat")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), Transcript.load(tmp_path / "chat").system) == (["chat"], "s")


def test_in_a_terminal(target, tmp_path):
    code = [f"x{line} = {line}" for line in range(14)]
    answer = (
        "**Bold** List<int>\x1b[2J\nsecond\n\n1. a\n\n2. b\n\n```python\n"
        + "\n".join(code)
        + "\n```\nEnd."
    )
    forced = json.dumps({"type": "choice", "choice": [answer]})
    command = [
        sys.executable,
        "-c",
        WITHOUT_TORCH,
        "chat",
        "-m",
        target,
        "--response-format",
        forced,
    ]
    terminal = Terminal(command, rows=12, XDG_STATE_HOME=str(tmp_path))

    def last_turn():
        terminal.enter(f"/save {tmp_path}/c")
        return said(json.loads((tmp_path / "c").read_text())["messages"])[-1]

    with terminal.program:
        lines = [line.strip() for line in terminal.enter("\x1b[200~one\rtwo\x1b[201~").split("\n")]
        shown = [line for line in lines if line][:-2]
        assert shown == [
            "> one",
            "two",
            r"Bold List<int>\x1b[2J",
            "second",
            "1 a",
            "2 b",
            *code,
            "End.",
        ]
        assert last_turn() == "one\ntwo"
        terminal.enter("\x1b[A" * 2 + "\x05!")  # up through the history, and to the line's end
        assert last_turn() == "one\ntwo!"
        terminal.enter("unmarked\rpaste")
        assert last_turn() == "unmarked\npaste"
        assert "/retry" in terminal.enter("/help")
        assert "no command /hepl" in terminal.enter("/hepl")
        terminal.program.sendeof()
        terminal.program.read()
        assert terminal.program.wait() == 0
    assert "unmarked" in (tmp_path / "foretell/history").read_text()
