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
        self.at = 0  # in all the text so far
        self._text = ""
        self._forgotten = 0  # characters before `_text`
        self._ended = False

    def push(self, text: str, *, last: bool) -> None:
        self._text += text.replace(END, "") + END * last
        self._ended = last

    def forget(self, before: int) -> int:
        """Drops text to which no reader will go back. Returns how many characters are left."""
        self._text, self._forgotten = self._text[before - self._forgotten :], before
        return len(self._text.removesuffix(END))

    def match(self, pattern: str) -> "Reading[Match | None]":
        """Moves past the pattern, if it comes next."""
        while True:
            at = self.at - self._forgotten
            found = _compiled(pattern).match(self._text, at, partial=not self._ended)
            if not found or not found.partial:
                self.at += len(found[0]) if found else 0
                return found
            yield

    def expect(self, pattern: str) -> "Reading[Match]":
        if not (found := (yield from self.match(pattern))):
            raise Malformed
        return found

    def until(self, pattern: str, sink: Sink, *others: str) -> "Reading[Match | None]":
        """Passes on all the text before the pattern, and moves past it. None at the end.

        One of `others` counts only where it begins before anything that may yet be the pattern.
        """
        while True:
            at, partial = self.at - self._forgotten, not self._ended
            each = (
                _compiled(p).search(self._text, at, partial=partial) for p in (pattern, *others)
            )
            found = min(filter(None, each), key=lambda match: match.start(), default=None)
            stop = found.start() if found else len(self._text) - self._ended
            if stop > at:
                sink(self._text[at:stop])
                self.at += stop - at
            if found and not found.partial:
                self.at += len(found[0])
                return found
            if self._ended:
                return None
            yield


@lru_cache(maxsize=512)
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
