"""Reading text that is still arriving.

A reader is a generator that yields whenever it needs more text. It decides nothing that later text
could change, so how the text is cut into pieces does not matter.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

_Result = TypeVar("_Result")

Reading: TypeAlias = Generator[None, None, _Result]
Match: TypeAlias = "regex.Match[str]"
Sink = Callable[[str], object]

END = "\U0010ffff"  # follows the last text, so that a pattern can ask for the end

_compiled = lru_cache(maxsize=512)(regex.compile)


class Malformed(Exception):
    """The text does not go on as the format says."""


class Scanner:
    """A pattern must end in something fixed, since the first whole match is taken."""

    def __init__(self) -> None:
        self.at = 0
        self._text = ""
        self._ended = False

    def push(self, text: str, *, last: bool) -> None:
        self._text += text.replace(END, "") + END * last
        self._ended = last

    def match(self, pattern: str) -> "Reading[Match | None]":
        """Moves past the pattern, if it comes next."""
        while True:
            found = _compiled(pattern).match(self._text, self.at, partial=not self._ended)
            if not found or not found.partial:
                self.at = found.end() if found else self.at
                return found
            yield

    def expect(self, pattern: str) -> "Reading[Match]":
        if not (found := (yield from self.match(pattern))):
            raise Malformed
        return found

    def until(self, pattern: str, sink: Sink) -> "Reading[Match | None]":
        """Passes on all the text before the pattern, and moves past it. None at the end."""
        while True:
            found = _compiled(pattern).search(self._text, self.at, partial=not self._ended)
            stop = found.start() if found else len(self._text) - self._ended
            if stop > self.at:
                sink(self._text[self.at : stop])
                self.at = stop
            if found and not found.partial:
                self.at = found.end()
                return found
            if self._ended:
                return None
            yield


def loosely(text: str) -> str:
    """A pattern for a format's own text, with any white space between its tags and words."""
    words = regex.findall(r"\$[a-z]+|[^\s$>\]]*[>\]]|[^\s$>\]]+", text)
    holes = {
        "$name": r"(?P<name>[\w./-]++(?::[^\W\d][\w./-]*+)*+)",
        "$key": r"(?P<key>[^<>\"\n]++)",
        "$id": r"[\w-]++",
        "$string": r"(?P<string>true|false)",
    }
    return "".join(r"\s*+" + holes.get(word, regex.escape(word)) for word in words)
