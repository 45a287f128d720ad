"""`foretell bench`."""

import json
import shlex
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from foretell.bench import report as reports
from foretell.bench.cases import load_cases
from foretell.bench.figures import Figures
from foretell.bench.run import OVERALL, Report, compare
from foretell.bench.verdict import verdict
from foretell.cli.commands import flag_of
from foretell.cli.flags import (
    DRAFT_HELP,
    PROMPTS_HELP,
    DraftFlags,
    FileFlags,
    JsonFlag,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    check_flags_reach,
)
from foretell.cli.terminal import figure, print_table, visible
from foretell.runtime.engine import Engine
from foretell.settings.options import Options

_DEFAULTS: Options = {"max_tokens": 96, "temperature": 0, "seed": 0}
_HEADERS = (
    "tokens\n/s",
    "speed\n-up",
    "tokens\n/pass",
    "right",
    "right by\ndepth, %",
    "first\ntoken",
    "same",
)
_WIDTH = 80


def bench(
    target: ModelFlags,
    prompting: PromptFlags,
    reading: FileFlags,
    sampling: SamplingFlags,
    draft: Annotated[list[str] | None, Option(help=f"{DRAFT_HELP} Repeat to compare.")] = None,
    prompts: Annotated[Path | None, Option(help=PROMPTS_HELP)] = None,
    limit: Annotated[int | None, Option(min=1, help="Prompts, from each task in turn.")] = None,
    each: Annotated[bool, Option("--each", help="List every prompt's figures too.")] = False,
    as_json: JsonFlag = False,
    plot: Annotated[Path | None, Option(help="Draw a chart to this image file.")] = None,
) -> None:
    """Compare drafters with plain decoding. Greedy, with 96 new tokens, unless flags say more."""
    rows = load_cases(prompts, limit, reading.columns(), reading.format)
    if plot:
        reports.check_plot(plot)
    names = draft or ["auto"]
    drafts = dict(zip(names, target.drafting.parse(names, target.spec), strict=True))
    options: Options = {**_DEFAULTS, **sampling.options()}
    for row in rows:
        check_flags_reach(row, prompting, options)
    with Engine(target.config) as engine:
        model = engine.load(replace(target.spec, draft=None))
        report = compare(model, drafts, rows, prompting.for_tokenizer(model.tokenizer), options)
    if as_json:
        print(json.dumps(reports.as_json(report), indent=2))
    else:
        _print(report, each=each)
        _say(_advice(report, target.drafting))
    if plot:
        reports.plot(report, plot)


def _cells(figures: Figures) -> list[str]:
    return [
        figure(figures.tokens_per_second, ".1f"),
        figure(figures.speedup, ".2f", "x"),
        figure(figures.tokens_per_pass, ".2f"),
        figure(figures.acceptance_rate, ".0%"),
        " ".join(f"{100 * rate:.0f}" for rate in figures.acceptance_by_depth[:3]) or "-",
        figure(figures.first_token_seconds, ".2f", " s"),
        f"{figures.same_as_plain}/{figures.prompts}",
    ]


def _print(report: Report, *, each: bool) -> None:
    for contender in report.contenders:
        lines = [f"line {row.line}" for row in report.rows] if each else []
        parts = {name: report.figures(contender, [index]) for index, name in enumerate(lines)}
        parts |= report.by_task(contender)
        if len(parts) > 1:
            rows = ([name, *_cells(figures)] for name, figures in parts.items())
            print_table(contender.name, ["task", *_HEADERS], rows, _WIDTH)
    overall = {each.name: report.by_task(each)[OVERALL] for each in report.contenders}
    rows = ([name, *_cells(figures)] for name, figures in overall.items())
    print_table(f"{report.model} ({report.backend})", ["draft", *_HEADERS], rows, _WIDTH)
    if report.bandwidth and (speed := next(iter(overall.values())).tokens_per_second):
        read = speed * report.weight_bytes
        _say(
            f"Plain decoding reads weights at {read / 1e9:.1f} GB/s: "
            f"{read / report.bandwidth:.0%} of the {report.bandwidth / 1e9:.1f} GB/s measured."
        )


def _advice(report: Report, drafting: DraftFlags) -> str:
    best = verdict(report)
    if best is None:
        return "Verdict: there is no drafter to compare, or the answers were too short to time."
    flags = [] if best.draft == "auto" else ["--draft", best.draft]
    names = best.draft.split("+")
    for name, value in asdict(drafting).items():
        is_used = "lookup" in names if "lookup" in name else set(names) != {"lookup"}
        if value is not None and (is_used or best.draft == "auto"):
            flags += [flag_of(name), str(value)]
    use = shlex.join(flags) or "the defaults, with no flag"
    margin = "" if best.margin is None else f" +/- {best.margin:.2f}"
    gain = f"{best.speedup:.2f}{margin} times the speed of plain decoding"
    if best.is_clear:
        return f"Verdict: use {use}, for {gain}."
    if best.margin is not None and best.speedup + best.margin < 1:
        return f"Verdict: use --draft none. The best drafter ({use}) gave {gain}."
    return f"Verdict: no clear gain. The best drafter ({use}) gave {gain}; more prompts would tell."


def _say(text: str) -> None:
    print(textwrap.fill(visible(text), _WIDTH, break_long_words=False, break_on_hyphens=False))
