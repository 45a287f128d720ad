"""Tokens into text, a token at a time."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

_INCOMPLETE = "\ufffd"
_LONGEST_CHARACTER = 4  # tokens
_LEAD_IN = 16  # tokens of a prompt in which to look for a whole character

Decode = Callable[[Sequence[int]], str]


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
    """Holds back half a character. `tags` are special tokens that a parser must see as text."""

    def __init__(
        self, decode: Decode, continues: Sequence[int] = (), tags: Mapping[int, str] | None = None
    ) -> None:
        self._decode = decode
        self._tags = tags or {}
        whole, half = _lead_in(decode, continues)
        self._window = whole + half
        self._settled = len(whole)  # tokens of the window whose text is complete
        self._taken = len(decode(self._window).rstrip(_INCOMPLETE) or decode(whole))  # characters
        self._unreleased: deque[str] = deque()  # for each character; empty for those of a tag

    def push(self, token: int) -> str:
        """The text that the token completes, or its tag."""
        text = self._tags.get(token) or self._new_text(token)
        self._unreleased += [""] * len(text) if token in self._tags else text
        return text

    def release(self, held: int = 0) -> str:
        """What `push` has given, without tags, but for the last `held` characters of it."""
        return "".join(self._unreleased.popleft() for _ in range(len(self._unreleased) - held))

    def _new_text(self, token: int) -> str:
        self._window.append(token)
        whole = self._decode(self._window)
        text = whole.rstrip(_INCOMPLETE)[self._taken :]
        self._taken += len(text)
        if not text and len(self._window) > _LEAD_IN and not self._decode([token]):
            self._window.pop()  # or a run of special tokens would be decoded again and again
        elif text and not whole.endswith(_INCOMPLETE):
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._taken = len(self._decode(self._window))
        return text
