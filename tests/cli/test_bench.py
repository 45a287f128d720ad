import json
from dataclasses import replace

import pytest

from foretell.bench.run import Contender, Report
from foretell.cli.bench import _advice
from foretell.cli.flags import DraftFlags

import tiny


@pytest.fixture
def prompts(tmp_path):
    rows = [("a", tiny.TEXT), ("a", "one"), ("a", "two"), ("[bold]b", tiny.TEXT), ("[bold]b", "x")]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"category": task, "prompt": p}) for task, p in rows))
    return path


def test_drafters_side_by_side(command, llm, target, draft, prompts, tmp_path):
    flags = ["--draft", draft, "--draft", "lookup", "--gamma", 3, "--max-tokens", 24, "--raw"]
    flags += ["--prompts", prompts, "--limit", 3, "--json", "--plot", tmp_path / "chart.png"]
    report = json.loads(command("bench", "-m", target, *flags).out)
    plain, drafted, lookup, alone = report["contenders"]
    assert [plain["name"], lookup["name"], alone["name"]] == ["plain", "lookup", f"{draft} alone"]
    assert [row["line"] for row in drafted["prompts"]] == [1, 2, 4]
    assert drafted["prompts"][1]["text"] == llm.generate("one", max_tokens=24).text
    assert list(drafted["tasks"]) == ["a", "[bold]b", "overall"]
    overall = drafted["tasks"]["overall"]
    assert overall["same_as_plain"] == 3 > alone["tasks"]["overall"]["same_as_plain"]
    assert 0 < overall["acceptance_rate"] < 1 < overall["tokens_per_pass"]
    assert len(overall["acceptance_by_depth"]) == 3
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_shows_task_names_as_text(command, target, prompts):
    out = command("bench", "-m", target, "--prompts", prompts, "--max-tokens", 4, "--each").out
    assert all(word in out for word in ("[bold]b", "line 5", "5/5", "Verdict: "))
    assert max(map(len, out.splitlines())) <= 80


def test_built_in_prompts(command, target):
    assert "6/6" in command("bench", "-m", target, "--max-tokens", 4).out


@pytest.mark.parametrize("row", ["{oops", json.dumps({"prompt": "x" * 600})])
def test_a_bad_row_is_named_by_its_line(command, target, prompts, row):
    prompts.write_text(prompts.read_text() + "\n\n" + row)
    ran = command("bench", "-m", target, "--prompts", prompts)
    assert ran.status == 1
    assert "line 7" in ran.err


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [
        ((0.4, 0.5, 0.6), "use --draft 'my draft' --gamma 3, for 2.00 +/- 0.47 times"),
        ((0.4, 0.5, 1.8), "no clear gain"),
        ((2, 2, 2), "use --draft none"),
    ],
)
def test_the_verdict_names_the_flags_and_the_uncertainty(llm, seconds, advice):
    result = llm.generate("a", max_tokens=3)

    def taking(flag, times):
        results = [replace(result, stats=replace(result.stats, decode_seconds=t)) for t in times]
        return Contender(flag, None, None, flag=flag, results=results)

    contenders = [taking("none", [1] * 3), taking("lookup", [3] * 3), taking("my draft", seconds)]
    report = Report("model", "native", [None] * 3, contenders, 1, None)
    assert advice in _advice(report, DraftFlags(gamma=3, lookup_ngram=2))
