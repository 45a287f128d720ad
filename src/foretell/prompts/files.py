"""A file of prompts, streamed. Its suffix says its format."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from foretell.core import checks
from foretell.core.errors import ForetellError, cause_of, explained
from foretell.prompts.columns import PROMPT_COLUMNS, Columns, column_key
from foretell.prompts.json_files import read_json
from foretell.prompts.lines import read_lines, unmarked
from foretell.prompts.parquet import read_parquet
from foretell.prompts.rows import Row, make_row
from foretell.prompts.tables import find_header, read_table

STANDARD_INPUT = Path("-")
ANY_COLUMNS = Columns()
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_SUFFIXES = {f".{each}": each for each in FORMATS} | {
    ".txt": "text",
    ".ndjson": "jsonl",
    ".tab": "tsv",
}
_SHOWN_BYTES = 20  # on each side of one that is not UTF-8

Records = Iterator[tuple[int, object]]


def read_text(path: Path) -> str:
    """A whole file, or standard input."""
    with _on_disk(path) as real, _reading(name_of(path)):
        return real.read_text(encoding="utf-8-sig")


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_prompts(
    path: Path, columns: Columns = ANY_COLUMNS, format: str | None = None
) -> Iterator["PromptFile"]:
    format = _format_of(path) if format is None else checks.one_of("--format", format, FORMATS)
    with _on_disk(path) as real:
        yield PromptFile(name_of(path), real, format, columns)


@dataclass(frozen=True)
class PromptFile:
    """Each iteration reads it anew. A bad row comes with its `error`, and the others follow."""

    name: str
    path: Path
    format: str
    columns: Columns

    def __iter__(self) -> Iterator[Row]:
        line = None
        with _reading(self.name):
            for line, record in self._records():
                yield make_row(line, record, self.columns)
        if line is None:
            raise ForetellError(f"{self.name} holds no prompts")

    def _records(self) -> Records:
        if self.format == "parquet":
            yield from read_parquet(self.path, self.columns)
            return
        with self.path.open(encoding="utf-8-sig") as file:
            match self.format:
                case "text":
                    yield from self._text(file)
                case "csv" | "tsv":
                    yield from self._table(file)
                case _:
                    yield from read_json(file, is_lines=self.format == "jsonl")

    def _text(self, file: TextIO) -> Records:
        asked = {*self.columns.chosen, *map(column_key, self.columns.keep)}
        if absent := asked - {"text", "prompt"}:
            raise ForetellError(
                f"each line is a prompt, in the column text, so there is no column {min(absent)}; "
                "for a table or JSON, give --format"
            )
        return read_lines(file)

    def _table(self, file: TextIO) -> Records:
        def lines() -> Iterator[str]:
            file.seek(0)
            return unmarked(file)

        if header := find_header(lines, self.columns.chosen or PROMPT_COLUMNS):
            self.columns.check(header.columns, f"the header on line {header.line}")
            yield from read_table(lines(), header)


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        raise ForetellError(f"{path} is a workbook; save its sheet as CSV, in UTF-8")
    if suffix not in _SUFFIXES:
        raise ForetellError(
            f"{name_of(path)} has no suffix that says its format; "
            f"give --format, with one of {', '.join(FORMATS)}"
        )
    return _SUFFIXES[suffix]


@contextmanager
def _on_disk(path: Path) -> Iterator[Path]:
    """A file that can be read twice. A pipe is copied to one."""
    if path != STANDARD_INPUT and (path.is_file() or not path.exists()):
        yield path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "prompts")
        with explained(f"cannot read {name_of(path)}"), copy.open("wb") as file:
            if path == STANDARD_INPUT:
                shutil.copyfileobj(sys.stdin.buffer, file)
            else:
                with path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, file)
        yield copy


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Puts the file's name in every error."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - _SHOWN_BYTES) : error.end + _SHOWN_BYTES]
        problem = f"is not UTF-8 text, near {repr(near)[1:]}; save it as UTF-8"
        raise ForetellError(f"{name} {problem}") from error
    except (ForetellError, OSError, ValueError, RecursionError) as error:
        raise ForetellError(f"{name}: {cause_of(error)}") from error
