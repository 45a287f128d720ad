"""The tables of docs/performance.md, each between two markers, and the chart of the first."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

Row = dict[str, str]  # by column. The first cell names what was measured

CHARTED = "decode"
COLORS = ("#2e9e44", "#9fd6aa", "#6b7680", "#b4bcc4", "#4a90c2")


class Table(NamedTuple):
    name: str  # as in its markers
    rows: Sequence[Row]
    note: str = ""  # settings that hold for every row
    is_published: bool = True  # a comparison with another version is only printed
    machine: str = ""  # if it is not the processor

    @property
    def caption(self) -> str:
        return f"On {self.machine}. {self.note}".strip()

    def markdown(self) -> str:
        header = list(self.rows[0])
        head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *map(_cells, self.rows)))
        return "\n".join([self.caption, "", head, "|---" * len(header) + "|", *body])

    def after(self, earlier: Sequence[Row]) -> "Table":
        """With the earlier rows of other subjects. A subject's rows are all from one run."""
        subjects = {_cells(row)[0]: [] for row in (*earlier, *self.rows)}
        measured = {_cells(row)[0] for row in self.rows}
        for row in (*(row for row in earlier if _cells(row)[0] not in measured), *self.rows):
            subjects[_cells(row)[0]].append(dict(row))
        return self._replace(rows=[row for rows in subjects.values() for row in rows])


def write(page: Path, table: Table, *, keep: bool) -> None:
    """With `keep`, rows stay if their caption and columns are those of the new ones."""
    text = page.read_text("utf-8")
    found = re.search(rf"(?s)<!-- {table.name} -->\n(.*?)<!-- end -->", text)
    if not found:
        raise LookupError(f"{page} has no marker <!-- {table.name} -->")
    old, new = found[1].strip().splitlines(), table.markdown().splitlines()
    if keep and old[:3] == new[:3]:
        cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in old[4:])
        table = table.after([dict(zip(table.rows[0], each, strict=True)) for each in cells])
    text = f"{text[: found.start(1)]}{table.markdown()}\n{text[found.end(1) :]}"
    page.write_text(text, "utf-8")
    if table.name == CHARTED:
        _draw(table, page.with_name("speed.svg"))


def _cells(row: Row) -> list[str]:
    return list(row.values())


def _draw(table: Table, file: Path) -> None:
    speeds: dict[str, dict[str, float]] = {}  # by bar, and then by model
    for row in table.rows:
        bar = f"{row['Engine']} at its best"
        if row["Engine"] == "Foretell":
            bar = {"default": "Foretell", "plain": "Foretell, no draft"}.get(row["Setting"])
        if bar:
            own = speeds.setdefault(bar, {})
            own[row["Model"]] = max(own.get(row["Model"], 0), float(row["Decode tok/s"]))
    models, height = list(speeds["Foretell"]), 0.8 / len(speeds)
    style = {"svg.fonttype": "none", "svg.hashsalt": "foretell"}
    with rc_context(style | {"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(7, 1.2 + 0.25 * len(models) * len(speeds)), layout="constrained")
        axes = figure.subplots()
        axes.set_prop_cycle(color=COLORS)
        for shift, (bar, own) in enumerate(speeds.items()):
            places = [models.index(model) - 0.4 + (shift + 0.5) * height for model in own]
            bars = axes.barh(places, list(own.values()), height, label=bar)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(models)), models)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xlabel(f"tokens a second, on {table.machine}".replace("`", ""), fontsize=8)
        figure.legend(
            loc="outside upper right", ncols=min(4, len(speeds)), frameon=False, fontsize=8
        )
        figure.savefig(file, metadata={"Date": None})
