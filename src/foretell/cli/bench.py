"""`foretell bench`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from foretell.api.options import Options
from foretell.bench import report as reports
from foretell.bench.cases import load_cases
from foretell.bench.figures import Figures
from foretell.bench.run import OVERALL, Report, compare
from foretell.cli.flags import (
    DRAFT_HELP,
    DraftFlags,
    JsonFlag,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
)
from foretell.cli.terminal import figure, print_table

_DEFAULTS: Options = {"max_tokens": 96, "temperature": 0, "seed": 0}
_HEADERS = ("tokens/s", "speed-up", "tokens/pass", "accepted", "by depth", "first token", "same")


def bench(
    target: ModelFlags,
    drafting: DraftFlags,
    framing: PromptFlags,
    sampling: SamplingFlags,
    draft: Annotated[list[str] | None, Option(help=f"{DRAFT_HELP} Repeat to compare.")] = None,
    prompts: Annotated[Path | None, Option(help="JSON Lines, or a prompt on each line.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Prompts, from each task in turn.")] = None,
    each: Annotated[bool, Option("--each", help="List every prompt's figures too.")] = False,
    as_json: JsonFlag = False,
    plot: Annotated[Path | None, Option(help="Draw a chart to this image file.")] = None,
) -> None:
    """Compare drafters with plain decoding. Greedy, with 96 new tokens, unless flags say more."""
    rows = load_cases(prompts, limit)
    if plot:
        reports.check_plot(plot)
    names = draft or ["auto"]
    drafts = dict(zip(names, drafting.parse(names, target), strict=True))
    options: Options = {**_DEFAULTS, **sampling.options()}
    runtime = target.load(None)
    with closing(runtime.scheduler):
        report = compare(runtime, drafts, rows, framing.for_model(runtime), options)
    if as_json:
        print(json.dumps(reports.as_json(report), indent=2))
    else:
        _print(report, each=each)
    if plot:
        reports.plot(report, plot)


def _cells(figures: Figures) -> list[str]:
    return [
        figure(figures.tokens_per_second, ".1f"),
        figure(figures.speedup, ".2f", "x"),
        figure(figures.tokens_per_pass, ".2f"),
        figure(figures.acceptance_rate, ".0%"),
        " ".join(f"{rate:.0%}" for rate in figures.acceptance_by_depth[:4]) or "-",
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
            print_table(contender.name, ["task", *_HEADERS], rows)
    overall = {each.name: report.by_task(each)[OVERALL] for each in report.contenders}
    rows = ([name, *_cells(figures)] for name, figures in overall.items())
    print_table(f"{report.model} ({report.backend})", ["draft", *_HEADERS], rows)
    if report.bandwidth and (speed := next(iter(overall.values())).tokens_per_second):
        read = speed * report.weight_bytes
        print(
            f"Plain decoding reads weights at {read / 1e9:.1f} GB/s: "
            f"{read / report.bandwidth:.0%} of the {report.bandwidth / 1e9:.1f} GB/s measured."
        )
