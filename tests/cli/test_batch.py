import json
from contextlib import closing

import pytest

from foretell.batch.output import Output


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
    with closing(Output(tmp_path / "busy.jsonl", "job")):
        assert "another job is writing" in batch(output="busy.jsonl").err
    assert {path: path.read_bytes() for path in before} == before


def test_a_bad_setting_ends_the_job_and_writes_no_row(batch, tmp_path):
    assert batch("--top-p", 2).status == 1
    assert (tmp_path / "out.jsonl").read_text() == ""
