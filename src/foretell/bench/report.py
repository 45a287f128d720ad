"""A report as JSON and as a chart."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from foretell.bench.run import Report
from foretell.bench.verdict import verdict
from foretell.core.errors import ForetellError, explained


def as_json(report: Report) -> dict[str, Any]:
    return {
        "model": report.model,
        "backend": report.backend,
        "weight_bytes": report.weight_bytes,
        "bandwidth": report.bandwidth,
        "verdict": (best := verdict(report)) and asdict(best),
        "contenders": [
            {
                "name": contender.name,
                "tasks": {task: asdict(each) for task, each in report.by_task(contender).items()},
                "prompts": [
                    {
                        "line": row.line,
                        "task": row.task,
                        "text": result.text,
                        **asdict(report.figures(contender, [index])),
                    }
                    for index, (row, result) in enumerate(
                        zip(report.rows, contender.results, strict=True)
                    )
                ],
            }
            for contender in report.contenders
        ],
    }


def check_plot(path: Path) -> None:
    """Called before the benchmark, so that its minutes are not lost to a wrong path."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ForetellError('a plot needs matplotlib: pip install "foretell[plot]"') from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ForetellError(f"{path} must end in an image format such as .png or .svg")
    if not path.parent.is_dir():
        raise ForetellError(f"the folder {path.parent} does not exist")


def plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    contenders = [contender for contender in report.contenders if contender.is_target]
    with rc_context({"text.parse_math": False}), explained(f"cannot write {path}"):
        figure = Figure(figsize=(9, 4.5), layout="constrained")
        axes = figure.subplots()
        width = 0.8 / len(contenders)
        for index, contender in enumerate(contenders):
            tasks = report.by_task(contender)
            places = [place + (index + 0.5) * width - 0.4 for place in range(len(tasks))]
            speeds = [figures.tokens_per_second or 0 for figures in tasks.values()]
            axes.bar(places, speeds, width, label=contender.name)
            axes.set_xticks(range(len(tasks)), list(tasks), rotation=20, ha="right")
        axes.set(title=report.model, ylabel="tokens a second")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path)
