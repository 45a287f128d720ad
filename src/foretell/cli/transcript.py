"""A chat's messages: which of them still fit the context, and the file that they are saved in."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from foretell.core.errors import ForetellError, explained
from foretell.prompts.files import read_text
from foretell.text.tokenizer import Message

_FORMAT = 1


@dataclass
class Transcript:
    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    dropped: int = 0  # of the oldest messages, which the model no longer sees

    def first_to_send(
        self, turn: Message, length: Callable[[list[Message]], float], most: int
    ) -> int:
        """The index of the oldest message that goes with a new turn, in `most` tokens of prompt.

        Once any must go, more do, so that the next turns can reuse this one's cache.
        """
        if length([*self.messages[self.dropped :], turn]) <= most:
            return self.dropped
        starts = (
            at
            for at, each in enumerate(self.messages)
            if at > self.dropped and each["role"] == "user"
        )
        fitting = (at for at in starts if length([*self.messages[at:], turn]) <= 2 * most // 3)
        return next(fitting, len(self.messages))

    def save(self, path: Path) -> None:
        """It replaces only a saved chat."""
        if path.exists():
            try:
                Transcript.load(path)
            except ForetellError:
                raise ForetellError(f"{path} holds something else; choose another name") from None
        system = [{"role": "system", "content": self.system}] if self.system else []
        stored = {"foretell_chat": _FORMAT, "messages": [*system, *self.messages]}
        partial = path.with_name(f".{path.name}.partial")
        with explained(f"cannot write {path}"):
            text = json.dumps(stored, indent=2, ensure_ascii=False)
            partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
            partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Transcript":
        with explained(f"{path} is not a saved chat"):
            stored = json.loads(read_text(path.absolute()))
            if stored.get("foretell_chat") != _FORMAT:
                raise ValueError(f'it lacks "foretell_chat": {_FORMAT}')
            messages = list(stored["messages"])
            if not all(
                isinstance(each[key], str) for each in messages for key in ("role", "content")
            ):
                raise ValueError("each message needs a role and a text")
        has_system = bool(messages) and messages[0]["role"] == "system"
        return Transcript(messages.pop(0)["content"] if has_system else None, messages)
