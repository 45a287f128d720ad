"""The lines of a text."""

from collections.abc import Iterable, Iterator


def unmarked(lines: Iterable[str]) -> Iterator[str]:
    """Without byte order marks: files that were joined have one each."""
    return (line.lstrip("\ufeff") for line in lines)


def read_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank, stripped, with their numbers."""
    stripped = map(str.strip, unmarked(lines))
    return ((number, line) for number, line in enumerate(stripped, 1) if line)
