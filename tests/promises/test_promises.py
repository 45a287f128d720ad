"""What a release stored still opens, and a job that it began goes on.

In `stored/` are a tiny random model, inputs, and files of each format version as a release wrote
them, cut off as by a kill. Only the model's path in `draft-1` has been edited, to be relative.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import foretell

HERE = Path(__file__).parent
FLAGS = ("-m", "model", "--max-tokens", 6)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))


@pytest.mark.parametrize(
    ("name", "arguments", "lines"),
    [
        ("batch-1.jsonl", ["prompts.jsonl"], [1, 2, 3, 4]),
        ("batch-2.jsonl", ["prompts.jsonl"], [1, 2, 3, 4]),
        ("batch-2.csv", ["prompts.jsonl"], [1, 2, 3, 4]),
        ("batch-2-chats.jsonl", ["chats.jsonl"], [1, 2, 3, 4]),
        ("batch-2-requests.jsonl", ["requests.jsonl"], [1, 2, 3, 4]),
        ("batch-2-lines.jsonl", ["lines.txt", "--system", "Be brief."], [1, 2, 4, 5]),
        (
            "batch-2-table.csv",
            ["table.csv", "--template", "About {topic}", "--keep", "note"],
            [2, 3, 4, 5],
        ),
    ],
)
def test_a_batch_output_resumes(command, name, arguments, lines):
    before = Path(name).read_bytes()
    ran = command("batch", *arguments, "-o", name, *FLAGS)
    assert (ran.status, "2 of them were there already" in ran.err) == (0, True)
    assert Path(name).read_bytes().startswith(before[: before.rindex(b"\n")])
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))
    assert [int(row["line"]) for row in rows] == lines
    assert len({row["job"] for row in rows}) == 1


def test_a_distilled_draft_loads_with_its_adapter_and_its_layers():
    def chances(draft):
        with foretell.load("model", draft=draft, device="cpu") as llm:
            trace = llm.generate("one", max_tokens=6, trace=True).trace
        return [guess.draft_probability for each in trace for guess in each.guesses]

    recorded = chances(foretell.DraftModel("draft-1", gamma=2))
    assert recorded == chances(
        foretell.DraftModel("self", adapter="draft-1", exit_layer=1, gamma=2)
    )
    assert recorded != chances(foretell.DraftModel("self", exit_layer=1, gamma=2))


def test_an_unfinished_distill_job_goes_on(command):
    draft = ["--draft", "self", "--draft-exit-layer", 1]
    before = json.loads(Path("unfinished-1/foretell_unfinished/progress.json").read_text())[
        "before"
    ]
    ran = command("distill", "--prompts", "prompts.jsonl", "-o", "unfinished-1", *draft, *FLAGS)
    assert (ran.status, "Trained for 9 steps" in ran.err) == (0, True)
    assert (
        json.loads(Path("unfinished-1/foretell_draft.json").read_text())["held_out"]["before"]
        == before
    )
    resumed, whole = (
        load_file(f"{name}/adapter_model.safetensors") for name in ("unfinished-1", "draft-1")
    )
    for name, weights in whole.items():
        assert resumed[name] == pytest.approx(weights, abs=3e-4)


def test_a_saved_chat_loads(command):
    ran = command("chat", *FLAGS, stdin=b"/load chat-1.json\n/save again.json\n")
    assert "Loaded 2 messages" in ran.err
    assert json.loads(Path("again.json").read_text()) == json.loads(Path("chat-1.json").read_text())
