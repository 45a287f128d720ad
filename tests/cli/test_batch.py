import json
import resource
import shutil
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from foretell.batch.output import Output

import tiny


@pytest.fixture
def batch(command, target, tmp_path):
    rows = [json.dumps({"prompt": f"row {index}", "id": index}) for index in range(70)]
    rows[3], rows[5] = "{oops", json.dumps({"prompt": "x" * 600})
    (tmp_path / "in.jsonl").write_text("\n".join(rows))

    def run(*flags, output="out.jsonl"):
        paths = [tmp_path / "in.jsonl", "-o", tmp_path / output]
        return command("batch", *paths, "-m", target, "--raw", "--max-tokens", 5, *flags)

    return run


def answers(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["line"], row["id"], row.get("tokens"), "error" in row) for row in rows]


def test_every_row_is_answered_in_order_and_bad_ones_get_errors(batch, llm, tmp_path):
    assert batch().status == 0
    rows = answers(tmp_path / "out.jsonl")
    assert [row[0] for row in rows] == list(range(1, 71))
    assert [row[0] for row in rows if row[3]] == [4, 6]
    assert rows[69] == (70, 69, llm.generate("row 69", max_tokens=5).tokens, False)


@pytest.mark.parametrize("cut", [0, 5, 3000, -1, None])
def test_a_killed_job_resumes_with_no_row_lost_or_doubled(batch, tmp_path, cut):
    output = tmp_path / "out.jsonl"
    batch()
    expected, kept = answers(output), output.read_bytes()[:cut]
    output.write_bytes(kept)
    assert batch("--draft", "none").status == 0
    assert answers(output) == expected
    assert output.read_bytes().startswith(kept[: kept.rfind(b"\n") + 1])


def test_nothing_else_is_ever_overwritten(batch, tmp_path):
    batch()
    (tmp_path / "notes.txt").write_text("no newline")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "in.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "other prompts or settings" in batch("--temperature", 1).err
    assert "holds something else" in batch(output="notes.txt").err
    assert "is the input" in batch(output="link.jsonl").err
    with closing(Output(tmp_path / "busy.jsonl", {2: "job"})):
        assert "another job is writing" in batch(output="busy.jsonl").err
    assert {path: path.read_bytes() for path in before} == before


def test_a_bad_setting_ends_the_job_and_writes_no_row(batch, tmp_path):
    assert batch("--top-p", 2).status == 1
    assert (tmp_path / "out.jsonl").read_text() == ""


def test_rows_that_lacked_memory_are_tried_again(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(f'{{"prompt": "{"a" * n}"}}' for n in (5, 300, 9)))
    assert "try those rows again" in batch("--cache-memory", "100KB").err
    assert [row[::3] for row in answers(tmp_path / "out.jsonl")] == [(1, 0), (2, 1), (3, 0)]
    assert batch().status == 0
    assert [row[::3] for row in answers(tmp_path / "out.jsonl")] == [(1, 0), (3, 0), (2, 0)]


def test_other_weights_in_the_same_folder_are_refused_and_a_moved_model_is_not(batch, tmp_path):
    folder = tmp_path / "model"
    assert batch("-m", tiny.save(tiny.model(seed=1), folder)).status == 0
    assert batch("-m", shutil.copytree(folder, tmp_path / "moved")).status == 0
    assert "model that has changed" in batch("-m", tiny.save(tiny.model(seed=2), folder)).err


def test_an_output_of_format_1_resumes(command, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(target)
    Path("in.txt").write_text("one\ntwo\nthree\n")
    stamp = '{"format": 1, "job": "7e6533fbe0c03fea", '
    kept = stamp + '"line": 1, "id": null, "text": "kept"}\n'
    failed = stamp + '"line": 2, "id": null, "error": "memory ran out while generating; try"}\n'
    Path("out").write_text(kept + failed + stamp[:9])
    assert command("batch", "in.txt", "-o", "out", "-m", "model", "--max-tokens", 2).status == 0
    lines = Path("out").read_text().splitlines(keepends=True)
    assert lines[0] == kept
    assert all(line.startswith(stamp) for line in lines)
    assert [row[::3] for row in answers(Path("out"))] == [(1, 0), (2, 0), (3, 0)]


def test_a_full_disk_gives_one_line_and_the_job_resumes(batch, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        ran = batch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.status == 1
    assert "cannot write" in ran.err.splitlines()[-1]
    assert batch().status == 0
    assert len(answers(tmp_path / "out.jsonl")) == 70


def test_resuming_holds_no_rows(tmp_path):
    row = json.dumps({"format": 2, "job": "j", "line": 0, "text": "x" * 500})
    rows = (row.replace('"line": 0', f'"line": {line}') + "\n" for line in range(10_000))
    (tmp_path / "out").write_text("".join(rows))
    tracemalloc.start()
    with closing(Output(tmp_path / "out", {2: "j"})) as output:
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(output.done), peak < 500_000) == (10_000, True)
