"""A file of prompts in any format, streamed."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from foretell.core.errors import ForetellError, cause_of, explained
from foretell.prompts.json_files import read_json_lines, read_json_values, read_lines
from foretell.prompts.rows import PROMPT_COLUMNS, Columns, Row, make_row
from foretell.prompts.tables import column_key, find_header, read_table

STANDARD_INPUT = Path("-")
ANY_COLUMNS = Columns()
_START_CHARACTERS = 1 << 16  # from which the format is told
_PARQUET_ROWS = 256  # decoded at a time
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")

Records = Iterable[tuple[int, object]]


def read_text(path: Path) -> str:
    """A whole file, or standard input."""
    with _on_disk(path) as (name, real), explained(f"cannot read {name} as UTF-8 text"):
        text = real.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ForetellError(f"cannot read {name} as UTF-8 text: it holds NUL bytes, as UTF-16 does")
    return text


@contextmanager
def open_prompts(path: Path, columns: Columns = ANY_COLUMNS) -> Iterator["PromptFile"]:
    if columns.prompt and columns.template:
        raise ForetellError("give --column or --template, not both")
    if columns.template is not None and not columns.chosen:
        raise ForetellError('--template must name a column, as in "Classify: {text}"')
    with _on_disk(path) as (name, real):
        yield PromptFile(name, real, columns)


@contextmanager
def _on_disk(path: Path) -> Iterator[tuple[str, Path]]:
    """Its name, and a file that can be read twice. A pipe is copied to one."""
    if path != STANDARD_INPUT and (path.is_file() or not path.exists()):
        yield str(path), path
        return
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with tempfile.NamedTemporaryFile() as copy:
        with explained(f"cannot read {name}"):
            if path == STANDARD_INPUT:
                shutil.copyfileobj(sys.stdin.buffer, copy.file)
            else:
                with path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy.file)
            copy.flush()
        yield name, Path(copy.name)


@dataclass(frozen=True)
class PromptFile:
    """Each iteration reads it anew. A bad row comes with its `error`, and the others follow."""

    name: str
    path: Path
    columns: Columns

    def __iter__(self) -> Iterator[Row]:
        line = None
        try:
            for line, record in self._records():
                yield make_row(line, record, self.columns)
        except UnicodeDecodeError as error:
            problem = f"line {self._undecodable_line()} is not UTF-8 text; save it as UTF-8"
            raise ForetellError(f"{self.name}: {problem}") from error
        except (ForetellError, OSError, ValueError, RecursionError) as error:
            raise ForetellError(f"{self.name}: {cause_of(error)}") from error
        if line is None:
            raise ForetellError(f"{self.name} holds no prompts")

    def _records(self) -> Records:
        with self.path.open("rb") as raw:
            is_parquet = raw.read(4) == b"PAR1"
        if is_parquet:
            yield from self._parquet()
        elif self.path.suffix.lower() in _WORKBOOKS:
            raise ForetellError("it is a workbook; save its sheet as CSV, in UTF-8")
        else:
            with self.path.open(encoding="utf-8-sig") as file:
                start = file.read(_START_CHARACTERS)
                file.seek(0)
                yield from self._text_records(file, start)

    def _text_records(self, file: TextIO, start: str) -> Records:
        if "\0" in start:
            raise ForetellError("it holds NUL bytes, as UTF-16 does; save it as UTF-8")
        suffix, first = self.path.suffix.lower(), start.lstrip()
        is_json = suffix in (".jsonl", ".ndjson", ".json")
        is_array = re.match(r"\[" if is_json else r'\[\s*[{"]', first)
        if (is_array and not re.match(r".*\]\s*\n\s*[^\s\],]", first)) or re.match(
            r'\{\s*\n\s*"', first
        ):
            return read_json_values(file)
        if is_json or re.match(r'\{\s*"', first):
            return read_json_lines(file)

        chosen, is_table = self.columns.chosen, suffix in (".csv", ".tsv", ".tab")
        header = find_header(start, chosen or PROMPT_COLUMNS)
        if header and (is_table or chosen or header[2][1:] or not suffix):
            if not is_table and chosen in ([], ["text"]):  # which a text file has too
                self._check_is_table(start, *header)
            self._check_columns(header[2], f"the header on line {header[0]}")
            return read_table(file, *header)
        if is_table and first:
            wanted = ", ".join(chosen or ("prompt", "question", "instruction", "messages"))
            raise ForetellError(
                f"no header names a column {wanted}, "
                f"and its first line is {first.splitlines()[0][:200]!r}; "
                "name the prompts' column with --column, or add a header"
            )
        self._check_columns(["text", "prompt"], "a text file")
        return read_lines(file)

    def _check_is_table(self, start: str, line: int, separator: str, names: Sequence[str]) -> None:
        """With no suffix to say so, a header must come first and have several columns."""
        if not names[1:] or any(each.strip() for each in start.split("\n")[: line - 1]):
            raise ForetellError(
                f"line {line} may be a table's header or a prompt; give a table the suffix .csv, "
                "and put such prompts in JSON Lines"
            )

    def _check_columns(self, names: Sequence[str], where: str) -> None:
        usual = [name for name in PROMPT_COLUMNS if name in names]
        asked = [*self.columns.chosen, *map(column_key, self.columns.keep)]
        for name in (*asked, *usual[:1]):
            if names.count(name) != 1:
                how_many = "more than one" if name in names else "no"
                raise ForetellError(
                    f"{where} has {how_many} column {name}; it has {', '.join(names)}"
                )
        if where != "a text file" and not self.columns.chosen and len(usual) != 1:
            raise ForetellError(
                f"{where} has {', '.join(names)}; choose the prompts' column with --column"
            )

    def _parquet(self) -> Records:
        try:
            from pyarrow import parquet
        except ImportError:
            raise ForetellError('Parquet is an extra: pip install "foretell[parquet]"') from None
        with parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            if "body" not in (names := [*map(column_key, file.schema_arrow.names)]):
                self._check_columns(names, "it")
            batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            # As JSON would hold them: dates become text.
            yield from enumerate(
                (
                    json.loads(json.dumps(row, default=str), object_hook=_without_nulls)
                    for row in rows
                ),
                1,
            )

    def _undecodable_line(self) -> int:
        with self.path.open(encoding="utf-8", errors="replace") as file:
            return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A Parquet struct has every field that any row has."""
    return {name: value for name, value in fields.items() if value is not None}
