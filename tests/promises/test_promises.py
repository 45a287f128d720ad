"""Programs written against a release keep working, and what it stored still opens.

`released/` has each release's interface. In `stored/` are a tiny random model, and files of each
format version, as the commit that introduced it wrote them and cut off as by a kill.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import foretell

from promises.interface import interface

HERE = Path(__file__).parent
FLAGS = ("-m", "model", "--max-tokens", 6)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))


@pytest.mark.parametrize("release", sorted(HERE.glob("released/*.json")), ids=lambda p: p.stem)
def test_nothing_that_was_released_is_gone_or_changed(release):
    assert set(json.loads(release.read_text())) - set(interface("model")) == set()


@pytest.mark.parametrize("name", ["batch-1.jsonl", "batch-2.jsonl", "batch-2.csv"])
def test_a_batch_output_resumes(command, name):
    before = Path(name).read_bytes()
    ran = command("batch", "prompts.jsonl", "-o", name, *FLAGS)
    assert (ran.status, "2 of them were there already" in ran.err) == (0, True)
    assert Path(name).read_bytes().startswith(before[: before.rindex(b"\n")])
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file) if name.endswith("csv") else map(json.loads, file))
    assert [int(row["line"]) for row in rows] == [1, 2, 3, 4]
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
