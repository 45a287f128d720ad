"""Tokens into text, a token at a time."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_LEAD_IN = 4  # tokens of context, enough to settle a leading space or a split character


class TextStream:
    """Holds back half a character, and text that may turn out to be a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str] = (),
        continues: Sequence[int] = (),
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        self._window = list(continues[-_LEAD_IN:])
        self._settled = len(self._window)  # tokens of the window whose text is complete
        self._taken = len(decode(self._window).rstrip(_INCOMPLETE))  # characters of its text
        self._held = ""

    def push(self, token: int) -> str:
        """The text that is now certain. It ends before a stop string."""
        self._held += self._new_text(token)
        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._held = self._held[: min(found)]
            return self.flush()
        starts = range(len(self._held))
        certain = next((at for at in starts if self._may_stop(at)), len(self._held))
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def flush(self) -> str:
        """What was held back for a stop string. Half a character is dropped."""
        text, self._held = self._held, ""
        return text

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
