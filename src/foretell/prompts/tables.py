"""CSV and TSV, as spreadsheets save them."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from foretell.core.errors import ForetellError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_HEADER_ROWS = 30  # within which the header must lie
_MOST_CELL_CHARACTERS = 1 << 24


def column_key(name: object) -> str:
    """The same for "Max Tokens" and "max_tokens"."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def _first_rows(start: str, separator: str) -> Iterator[list[str]]:
    with suppress(csv.Error):
        rows = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
        yield from islice(rows, _HEADER_ROWS)


def find_header(start: str, wanted: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The first row that names a wanted column: its line, its separator and its columns."""
    for number, line in enumerate(start.split("\n")[:_HEADER_ROWS], 1):
        splits = {each: next(_first_rows(line, each), []) for each in _SEPARATORS}
        named = {
            s: cells for s, cells in splits.items() if any(column_key(c) in wanted for c in cells)
        }
        if named:
            separator, cells = max(named.items(), key=lambda item: len(item[1]))
            return number, separator if cells[1:] else _NO_SEPARATOR, [*map(column_key, cells)]
    return None


def read_table(
    lines: Iterable[str], header_line: int, separator: str, columns: list[str]
) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row that is not empty, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    body = islice(lines, header_line, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(columns) :]):
                problem = f"it has {len(cells)} cells, and the header has {len(columns)}"
                yield line, ValueError(f"{problem}; a text with {separator!r} in it needs quotes")
            elif any(cells) and [*map(column_key, cells)] != columns:  # joined files repeat it
                yield line, dict(zip(columns, cells + [""] * len(columns), strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ForetellError(
            f"line {line}: a quoted cell does not end properly ({error}); "
            'a quote inside one is written ""'
        ) from None
