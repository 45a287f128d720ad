"""What each command does with an answer that breaks its schema."""

import csv
import json

import pytest

CHAT = [{"role": "user", "content": "hi"}]
# The grammar allows only [1, 1], and cannot enforce the last keyword.
SCHEMA = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


@pytest.fixture
def flags(target, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return ["-m", target, "--schema", tmp_path / "schema.json"]


@pytest.mark.parametrize("words", [["run"], ["run", "--json"], ["chat"]])
def test_run_and_a_piped_chat_fail(command, flags, words):
    ran = command(*words, *flags, stdin=b"hi\n")
    assert (ran.status, "non-unique" in ran.err.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_it_is_the_error_of_every_shape_of_row(command, flags, tmp_path, name):
    rows = [
        {"prompt": "hi"},
        {"url": "/v1/chat/completions", "body": {"messages": CHAT}},
        {"url": "/v1/completions", "body": {"prompt": "hi"}},
        {"url": "/v1/responses", "body": {"input": "hi"}},
        {"prompt": "hi", "max_tokens": 1},
    ]
    (tmp_path / "in.json").write_text(json.dumps([row | {"id": "own"} for row in rows]))
    ran = command("batch", tmp_path / "in.json", "-o", tmp_path / name, *flags, "--strict")
    assert (ran.status, ran.err.splitlines()[-1]) == (1, "5 rows: 0 answered, 1 cut off, 4 failed")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        *failed, cut = csv.DictReader(file) if name.endswith("csv") else map(json.loads, file)
    assert [(row["id"], "non-unique" in str(row["error"])) for row in failed] == [("own", True)] * 4
    assert (cut["finish_reason"], "parsed" in cut) == ("length", False)


def test_distill_learns_from_it(command, flags, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\nc\n")
    paths = ["--prompts", tmp_path / "in.txt", "-o", tmp_path / "out"]
    draft = ["--draft", "self", "--draft-exit-layer", 1, "--device", "cpu"]
    ran = command("distill", *paths, *draft, *flags)
    assert (ran.status, "Training on 2 answers" in ran.err) == (0, True)
