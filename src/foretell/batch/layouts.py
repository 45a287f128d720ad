"""How answers are laid out in an output file: as JSON Lines, or as a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Answer = Mapping[str, Any]

_BOM = b"\xef\xbb\xbf"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_COLUMNS = ("text", "reasoning", "tool_calls", "finish_reason", "error", "retry", "job")
_FIELDS = ("format", "line", "tokens", "stats", "message", "parsed", "response", "logprobs")


def kept_name(name: str) -> str:
    """An input column's name in the output, which may have that name for something else."""
    return f"input_{name}" if name in (*_COLUMNS, *_FIELDS) else name


class Stamp(NamedTuple):
    """What every row of an output carries."""

    format: int
    job: str  # its fingerprint


class Layout(Protocol):
    header: bytes
    stamps: list[Stamp]  # that the job may have. A file keeps its own, and a new one gets the first

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Each record after the header, and whether it is whole."""

    def is_ours(self, record: bytes, *, whole: bool) -> bool:
        """Whether this very job wrote it."""

    def decode(self, record: bytes) -> Answer: ...

    def encode(self, answer: Answer) -> bytes: ...


class JsonLines:
    """Every row starts with the format's version and the job's fingerprint."""

    header = b""

    def __init__(self, stamps: Iterable[Stamp]) -> None:
        self.stamps = list(stamps)

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        return ((line.removeprefix(_BOM), line.endswith(b"\n")) for line in lines)

    def is_ours(self, record: bytes, *, whole: bool) -> bool:
        def matches(stamp: Stamp) -> bool:
            start = json.dumps(stamp._asdict()).encode()[:-1]
            return record.strip().startswith(start) or (
                not whole and start.startswith(record.strip())
            )

        self.stamps = list(filter(matches, self.stamps))
        return bool(self.stamps)

    def decode(self, record: bytes) -> Answer:
        return dict(json.loads(record))

    def encode(self, answer: Answer) -> bytes:
        """JSON has no NaN or Infinity, so those become strings."""
        stamped = self.stamps[0]._asdict() | dict(answer)
        fields = json.loads(json.dumps(stamped), parse_constant=str)
        return json.dumps(fields).encode() + b"\n"


class Spreadsheet:
    """CSV that Excel reads as UTF-8. A cell that could be taken for a formula starts with `'`."""

    def __init__(self, stamps: Iterable[Stamp], kept: Sequence[str]) -> None:
        self.stamps = list(stamps)
        self._columns = list(dict.fromkeys(["line", "id", *kept, *_COLUMNS]))
        self.header = _BOM + _record(self._columns)

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(parts), True
                parts = []
        if parts:
            yield b"".join(parts), False

    def is_ours(self, record: bytes, *, whole: bool) -> bool:
        if whole:
            self.stamps = [s for s in self.stamps if record.endswith(_record([_spelled(s)]))]
        return bool(self.stamps)

    def decode(self, record: bytes) -> Answer:
        csv.field_size_limit(max(csv.field_size_limit(), len(record)))
        cells = dict(zip(self._columns, next(csv.reader([record.decode()])), strict=True))
        return cells | {"line": int(cells["line"])}

    def encode(self, answer: Answer) -> bytes:
        message = answer.get("message") or {"content": answer.get("text")}
        cells = dict(answer) | {
            "text": message.get("content"),
            "reasoning": message.get("reasoning_content"),
            "tool_calls": message.get("tool_calls"),
            "job": _spelled(self.stamps[0]),
        }
        return _record([cells.get(name) for name in self._columns])


def _spelled(stamp: Stamp) -> str:
    return f"format {stamp.format}, job {stamp.job}"


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if value.lstrip(" \n").startswith(_FORMULA_STARTS) else value


def _record(values: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return text.getvalue().encode(errors="backslashreplace")
