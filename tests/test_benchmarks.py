import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import tiny

ROOT = Path(__file__).parents[1]
DECODE = re.compile(r"(?s)<!-- decode -->.*<!-- decode by task -->.*?<!-- end -->")


def test_a_suite_rewrites_its_own_tables_and_the_chart(target, tmp_path):
    before = (ROOT / "docs/performance.md").read_text("utf-8")
    page, questions = tmp_path / "performance.md", tmp_path / "question.jsonl"
    page.write_text(before, "utf-8")
    rows = [
        {"question_id": number, "category": category, "turns": [tiny.TEXT[number:]]}
        for number, category in enumerate(["rag", "qa", "rag", "writing"])
    ]
    questions.write_text("\n".join(map(json.dumps, rows)))

    flags = ["--models", target, "--draft", "lookup", "--threads", "1", "--max-tokens", "8"]
    flags += ["--prompts", questions, "--per-task", "1", "--page", page]
    subprocess.run([sys.executable, "-m", "benchmarks", "decode", *flags], cwd=ROOT, check=True)

    after, name = page.read_text("utf-8"), Path(target).name
    assert DECODE.sub("", after) == DECODE.sub("", before)
    tables = DECODE.search(after)[0]
    assert "On 1 thread of " in tables
    assert "1.7B" not in tables  # those rows are from other settings
    assert "| Model | qa | chat | Tokens a pass |" in tables  # only odd ids
    assert re.search(rf"(?m)^\| {name} \| Foretell \| default \|  \| \d.* 2/2 \|$", tables)
    assert name in (tmp_path / "speed.svg").read_text("utf-8")


def test_a_run_replaces_all_the_rows_of_its_models_and_keeps_the_others(tmp_path):
    module, page = runpy.run_path(ROOT / "benchmarks/page.py"), tmp_path / "page.md"
    page.write_text("<!-- speed -->\n<!-- end -->")

    def written(*cells, keep=True):
        rows = [{"Model": model, "Speed": speed} for model, speed in cells]
        module["write"](page, module["Table"]("speed", rows, machine="a CPU"), keep=keep)
        return re.findall(r"\| (\w) \| (\d) \|", page.read_text())

    written("a1", "a2", "b3")
    assert written("a4") == [("a", "4"), ("b", "3")]
    assert written("c5", keep=False) == [("c", "5")]
