"""Tokens into text, a token at a time."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

_INCOMPLETE = "\ufffd"
_LONGEST_CHARACTER = 4  # tokens
_LEAD_IN = 16  # tokens of a prompt in which to look for a whole character

Decode = Callable[[Sequence[int]], str]


class Text(NamedTuple):
    plain: str
    tagged: str  # with the special tokens that were asked for


def _lead_in(decode: Decode, prompt: Sequence[int]) -> tuple[list[int], list[int]]:
    """A prompt's last tokens that make whole characters, and those of half a character after them.

    The first settle a leading space. With byte fallback, one stray byte would spoil its whole run.
    """
    tail = list(prompt[-_LEAD_IN:])
    for end in range(len(tail), max(0, len(tail) - _LONGEST_CHARACTER), -1):
        for start in range(end - 1, -1, -1):
            if (text := decode(tail[start:end])) and _INCOMPLETE not in text:
                return tail[start:end], tail[end:]
    return [], tail[-_LONGEST_CHARACTER:] if decode(tail).endswith(_INCOMPLETE) else []


class TextStream:
    """Holds back half a character, and text that may turn out to be a stop string.

    `tags` are special tokens that stop strings and the tagged text see.
    """

    def __init__(
        self,
        decode: Decode,
        stops: Sequence[str] = (),
        continues: Sequence[int] = (),
        tags: Mapping[int, str] | None = None,
    ) -> None:
        self.stopped: str | None = None  # by this stop string
        self._decode = decode
        self._stops = stops
        self._tags = tags or {}
        whole, half = _lead_in(decode, continues)
        self._window = whole + half
        self._settled = len(whole)  # tokens of the window whose text is complete
        self._taken = len(decode(self._window).rstrip(_INCOMPLETE) or decode(whole))  # characters
        self._held = ""
        self._is_plain: list[bool] = []  # for each held character

    def push(self, token: int) -> Text:
        """The text that is now certain. It ends before a stop string."""
        text = self._tags.get(token) or self._new_text(token)
        self._held += text
        self._is_plain += [token not in self._tags] * len(text)
        found = [(at, stop) for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            end, self.stopped = min(found)
            self._held = self._held[:end]
            return self.flush()
        starts = range(len(self._held))
        return self._release(next((at for at in starts if self._may_stop(at)), len(self._held)))

    def flush(self) -> Text:
        """What was held back for a stop string. Half a character is dropped."""
        return self._release(len(self._held))

    def _release(self, count: int) -> Text:
        tagged, self._held = self._held[:count], self._held[count:]
        plain = "".join(compress(tagged, self._is_plain))
        del self._is_plain[:count]
        return Text(plain, tagged)

    def _may_stop(self, at: int) -> bool:
        return any(stop.startswith(self._held[at:]) for stop in self._stops)

    def _new_text(self, token: int) -> str:
        self._window.append(token)
        whole = self._decode(self._window)
        text = whole.rstrip(_INCOMPLETE)[self._taken :]
        self._taken += len(text)
        if text and not whole.endswith(_INCOMPLETE):
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._taken = len(self._decode(self._window))
        return text
