"""JSON Lines, and JSON that is laid out freely, a value at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TextIO

from foretell.core.errors import ForetellError
from foretell.prompts.columns import Unreadable
from foretell.prompts.lines import read_lines

_PIECE_CHARACTERS = 1 << 16
_MOST_ROW_CHARACTERS = 1 << 25
_BETWEEN = re.compile(r"[\s,]*")
_ARRAY_AS_A_ROW = re.compile(r".*\]\s*\n\s*[^\s\],]")  # it ends with its line, and more follows
_INDENTED_OBJECT = re.compile(r'\{\s*\n\s*"')


def read_json(file: TextIO, *, is_lines: bool) -> Iterator[tuple[int, object]]:
    """Tools write an array, or a value on each line, under either suffix. The syntax says which.

    Where the file starts with neither, `is_lines` says whether that is one bad row among others.
    """
    start = file.read(_PIECE_CHARACTERS).lstrip()
    file.seek(0)
    if start.startswith("["):
        is_lines = bool(_ARRAY_AS_A_ROW.match(start))
    elif _INDENTED_OBJECT.match(start):
        is_lines = False
    elif not is_lines:
        is_lines = not any(isinstance(row, Unreadable) for _, row in islice(_json_lines(file), 1))
        file.seek(0)
    return _json_lines(file) if is_lines else _values(file)


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
    for number, line in read_lines(lines):
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            yield number, Unreadable(f"not one JSON object ({error.msg}, column {error.colno})")
        except (ValueError, RecursionError) as error:
            yield number, Unreadable(str(error))


def _values(file: TextIO) -> Iterator[tuple[int, object]]:
    """The items of an array, or objects that follow one another, numbered from 1."""
    decoder, text, lines_before = json.JSONDecoder(), file.read(_PIECE_CHARACTERS), 0
    is_array = text.lstrip().startswith("[")
    at = text.index("[") + 1 if is_array else 0
    numbers = count(1)
    while True:
        at = between.end() if (between := _BETWEEN.match(text, at)) else at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            rest = text[at:]
            more = (
                file.read(max(_PIECE_CHARACTERS, len(rest)))
                if len(rest) < _MOST_ROW_CHARACTERS
                else ""
            )
            if more:
                lines_before += text.count("\n", 0, at)
                text, at = rest + more, 0
            elif rest.strip() == "]" * is_array:
                return
            else:
                line = lines_before + error.lineno
                problem = error.msg if rest else "the array is not closed"
                raise ForetellError(f"line {line}: not valid JSON ({problem})") from None
        else:
            yield next(numbers), value
