import json
import os
import subprocess
import sys

import pytest

from foretell.cli.flags import DraftFlags
from foretell.cli.terminal import show_answer
from foretell.core.results import Part, Piece
from foretell.settings.drafts import DraftModel, Lookup
from foretell.settings.spec import ModelSpec

import tiny

CHAT = [{"role": "user", "content": "hi"}]


def test_the_answer_goes_to_standard_output_and_the_figures_to_standard_error(command, llm, target):
    ran = command("run", "hi", "-m", target, "--max-tokens", 20)
    assert (ran.status, ran.out) == (0, llm.generate(CHAT, max_tokens=20).text + "\n")
    assert "Drafting with lookup" in ran.err
    assert all(
        word in ran.err.splitlines()[-1] for word in ("tokens/s", "tokens/pass", "acceptance")
    )


@pytest.mark.parametrize(
    ("flags", "stdin", "prompt"),
    [
        (["--raw", "hi"], b"", "hi"),
        ([], b"hi\n", CHAT),
        (["--raw"], b"\xef\xbb\xbfa\r\nb\r\n", "a\nb"),
        (["-"], b"hi\n", CHAT),
        (["Why?"], b"  notes\n", [{"role": "user", "content": "  notes\n\nWhy?"}]),
        (["hi"], b"\n", CHAT),
        (["hi", "--prediction", "-"], b"a guess", CHAT),
        (["hi", "--system", "s"], b"", [{"role": "system", "content": "s"}, *CHAT]),
    ],
)
def test_ways_to_give_a_prompt(command, llm, target, flags, stdin, prompt):
    sampling = ["--max-tokens", 9, "--temperature", 1, "--seed", 4, "--logprobs", "--json"]
    printed = json.loads(command("run", "-m", target, *flags, *sampling, stdin=stdin).out)
    expected = llm.generate(prompt, max_tokens=9, temperature=1, seed=4, logprobs=True)
    assert (printed["text"], printed["logprobs"]) == (expected.text, expected.logprobs)
    assert printed["stats"]["tokens_per_pass"] >= 1


def test_a_model_with_no_template_runs_raw_and_says_so(command, llm, reference, tmp_path):
    tiny.save(reference, tmp_path, words=tiny.tokenizer(template=None))
    ran = command("run", "hi", "-m", tmp_path, "--max-tokens", 5)
    assert ran.out == llm.generate("hi", max_tokens=5).text + "\n"
    assert "no chat template" in ran.err


def test_trace_and_color(command, target, draft):
    flags = ["--draft", draft, "--gamma", 3, "--max-tokens", 40, "--trace", "--color"]
    ran = command("run", "hi", "-m", target, *flags)
    assert all(word in ran.err for word in ("round 1", "accepted", "rejected", "replacement"))
    assert "\x1b[38;5;" in ran.out


def test_a_models_control_codes_never_reach_a_terminal(command, llm, target, monkeypatch):
    (escape,) = llm.tokenizer.encode("\x1b", add_special_tokens=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    flags = ["--logit-bias", json.dumps({escape: 100}), "--max-tokens", 3, "--trace"]
    ran = command("run", "hi", "-m", target, *flags)
    assert ran.out == r"\x1b" * 3 + "\n"
    assert "\x1b" not in ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "prompt is empty"),
        (["hi", "--top-p", 2], "top_p"),
        (["hi", "--top-k", "many"], "--top-k"),
        (["hi", "--nonsense"], "--nonsense"),
        (["x" * 600], "512 tokens"),
        (["hi", "--gamma", 3], "gamma needs --draft"),
        (["hi", "--draft", "self", "--draft-skip-layers", "a"], "--draft-skip-layers"),
        (["\udcff"], "not valid Unicode"),
        (["hi", "--file", "absent.txt"], "absent.txt"),
        (["hi", "--prediction", "absent.txt"], "absent.txt"),
        (["hi", "--model", "/no/such/folder"], "neither a folder nor a hub model"),
    ],
)
def test_bad_input_gets_one_line(command, target, flags, message):
    ran = command("run", "-m", target, "--draft", "none", *flags)
    assert ran.status != 0
    assert (ran.out, ran.err.count("\n")) == ("", 1)
    assert message in ran.err


def test_draft_flags_become_drafters(monkeypatch):
    flags = DraftFlags(gamma=4, draft_skip_layers="1, 2", lookup_ngram=2)
    small = DraftModel("small", gamma=4, skip_layers=[1, 2])
    assert flags.parse(["small+lookup", "none"], ModelSpec(tiny.SMOL)) == [
        [small, Lookup(2)],
        ["none"],
    ]
    monkeypatch.setattr("foretell.cli.flags.automatic_draft", lambda *_, **__: tiny.SMOL)
    automatic = DraftFlags(gamma=4).parse(
        ["auto"], ModelSpec("HuggingFaceTB/SmolLM2-360M-Instruct")
    )
    assert automatic == [[DraftModel(tiny.SMOL, gamma=4)]]


def test_files_are_added_to_the_prompt(command, llm, target, tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbf  one\r\n")
    flags = ["run", "Why?", "-m", target, "--max-tokens", 5, "--file", tmp_path / "a"]
    both = f"{tmp_path}/a:\n  one\n\ntwo\n\nWhy?"
    for more, stdin, text in (
        ([], b"", "  one\n\nWhy?"),
        ([], b"two\n", both),
        (["--file", "-"], b"two\n", both),
    ):
        expected = llm.generate([{"role": "user", "content": text}], max_tokens=5).text
        assert command(*flags, *more, stdin=stdin).out == expected + "\n"


def test_a_limit_that_cuts_the_answer_is_named(command, target):
    flags = ["run", "hi", "-m", target, "--ignore-eos"]
    assert "cut off by --max-tokens" in command(*flags, "--max-tokens", 2, "--json").err
    assert "cut off by the end of the context" in command(*flags, "--max-context", 30).err


def test_a_schema_file(command, target, tmp_path):
    (tmp_path / "s.json").write_text('\ufeff{"const": {"a": 1}}')
    ran = command("run", "hi", "-m", target, "--schema", tmp_path / "s.json")
    assert (json.loads(ran.out), "cut off" in ran.err) == ({"a": 1}, False)


def test_reasoning_goes_dimmed_to_standard_error(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    parts = (Part("reasoning", "hm"), Part("content", "yes"))
    show_answer([Piece("", [], "result", parts=parts)], color=False, trace=False)
    assert capsys.readouterr() == ("yes\n", "\x1b[2mhm\x1b[0m\n\n")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_prompt_shows_its_progress_on_a_terminal(command, target, monkeypatch, is_terminal):
    monkeypatch.setattr("foretell.engine.round._QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    ran = command("run", "a" * 400, "-m", target, "--raw", "--max-tokens", 1)
    assert (" of 401 tokens, 0:0" in ran.err, "Reading" in ran.out) == (is_terminal, False)


def test_help_begins_with_the_everyday_flags(command):
    out = command("run", "-h").out
    marks = ["Everyday options:", "--model", "--max-tokens", "Drafting:", "--gamma", "Sampling:"]
    assert sorted(marks, key=out.index) == marks
    assert "pull" in command("-h").out


def without_torch(*arguments, stdin="", **environment):
    program = "import sys; sys.modules['torch'] = None; from foretell.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        capture_output=True,
        text=True,
        input=stdin,
        env=os.environ | environment,
    )


def test_the_native_back_end_needs_no_torch(target):
    """Nor does it need a terminal that can show every character."""
    flags = [
        "run",
        "hi",
        "-m",
        target,
        "--response-format",
        '{"type": "choice", "choice": ["a🎉b"]}',
    ]
    ran = without_torch(*flags, "--draft", "none", stdin="piped", PYTHONIOENCODING="latin-1")
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (0, "a\\U0001f389b\n", 1)


def test_a_model_that_needs_torch_names_the_extra(tmp_path):
    ran = without_torch("run", "hi", "-m", tiny.save(tiny.model("gpt_neox"), tmp_path))
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert "foretell[torch]" in ran.stderr


def test_no_network_and_no_cached_copy(tmp_path):
    ran = without_torch("run", "hi", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert "no cached copy" in ran.stderr


def test_models_lists_the_cache_with_how_each_would_run(tmp_path):
    for name, family in (("large", "qwen2"), ("neox", "gpt_neox")):
        repository, commit = tmp_path / f"models--someone--{name}", "0" * 40
        tiny.save(tiny.model(family), repository / "snapshots" / commit)
        if name == "large":
            tiny.edit_json(repository / "snapshots" / commit / "config.json", vocab_size=2**24)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
    ran = without_torch("models", "--json", HF_HUB_CACHE=str(tmp_path))
    listed = json.loads(ran.stdout)
    assert {"gemma3", "smollm3"} < set(listed["families"])
    assert [(each["name"], each["backend"], each["draft"]) for each in listed["models"]] == [
        ("someone/large", "native", f"{tiny.SMOL}+lookup"),
        ("someone/neox", "torch (not installed)", "lookup"),
    ]
