"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from foretell.core.errors import ForetellError
from foretell.prompts.columns import ID_COLUMNS, Unreadable, column_key

_SEPARATORS = "\t|;,"  # of two that fit equally well, the first is the rarer in prose
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_SAMPLE_ROWS = 50  # from which a table's separator and width are taken
_HINT = re.compile(r"sep=(.)\s*")  # a first line that tells Excel the separator
_MOST_CELL_CHARACTERS = 1 << 24


class TableRow(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    separator: str

    @property
    def width(self) -> int:
        """Without the empty cells with which a spreadsheet pads a title."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell)

    @property
    def columns(self) -> list[str]:
        return [*map(column_key, self.cells)]


def find_header(lines: Callable[[], Iterable[str]], wanted: Collection[str]) -> TableRow | None:
    """The first row that is as wide as the table, or None if there are no rows.

    Unquoted commas make a table look wider than its header, so the very first row is the header
    also if it names a wanted column. In a table of one column, a title is as wide as the rest, and
    only an empty row sets it apart.
    """

    def names_wanted(row: TableRow) -> bool:
        return any(name in wanted for name in row.columns)

    hint = _HINT.fullmatch(next(iter(lines()), ""))
    separators = hint[1] if hint else _SEPARATORS
    samples = [rows for each in separators if (rows := _sample(lines(), each)[bool(hint) :])]
    if not samples:
        return next(_rows(lines(), ","), None)  # which raises if the first row is broken
    header = _first_as_wide(table := max(samples, key=_regularity))
    if header.width == 1 and table[1:] and not names_wanted(header):
        is_set_apart = table[1].line > header.line + 1 and table[1].width == 1
        header = table[1] if is_set_apart and names_wanted(table[1]) else header
    tops = [rows[0] for rows in samples if names_wanted(rows[0])]
    top = max(tops, key=lambda row: len(row.cells), default=header)
    if top.line != header.line and names_wanted(header):
        raise ForetellError(
            f"line {top.line} or line {header.line} may be the header; "
            "delete the title, or put the prompts in quotes"
        )
    return top


def read_table(lines: Iterable[str], header: TableRow) -> Iterator[tuple[int, object]]:
    """Each row below the header that is not empty, with the line on which it starts."""
    columns = header.columns
    separator = header.separator if columns[1:] else _NO_SEPARATOR
    for row in _rows(lines, separator):
        is_repeat = columns[1:] and row.columns == columns  # as in files that were joined
        if row.line <= header.line or is_repeat:
            continue
        if row.width <= len(columns):
            yield row.line, dict(zip(columns, row.cells + [""] * len(columns), strict=False))
        else:
            problem = (
                f"it has {len(row.cells)} cells, and the header has {len(columns)}; "
                f"a text with {separator!r} in it needs quotes"
            )
            # Any cell but the first may have moved to its neighbour's column.
            yield row.line, Unreadable(problem, row.cells[0] if columns[0] in ID_COLUMNS else None)


def _rows(lines: Iterable[str], separator: str) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield TableRow(line, cells, separator)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ForetellError(
            f"line {line}: a quoted cell does not end properly ({error}); "
            'a quote inside one is written ""'
        ) from None


def _sample(lines: Iterable[str], separator: str) -> list[TableRow]:
    rows: list[TableRow] = []
    with suppress(ForetellError):  # with the wrong separator, quotes end in the wrong places
        rows.extend(islice(_rows(lines, separator), _SAMPLE_ROWS))
    return rows


def _regularity(rows: Sequence[TableRow]) -> float:
    """The share of the rows that the separator cuts into the same number of cells."""
    counts = Counter(len(row.cells) for row in rows if row.cells[1:])
    return max(counts.values(), default=0) / (len(rows) + 1)  # so that a lone row proves little


def _first_as_wide(rows: Sequence[TableRow]) -> TableRow:
    width = _commonest(row.width for row in rows)
    if _commonest(len(row.cells) for row in rows) > 1:  # later columns may be mostly empty
        width = max(width, 2)
    return next((row for row in rows if row.width >= width), rows[0])


def _commonest(numbers: Iterable[int]) -> int:
    counts = Counter(numbers)
    return max(counts, key=lambda number: (counts[number], number))
