"""A chat's messages: which of them still fit the context, and the file that they are saved in."""

import json
import os
import tempfile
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
    versions: list[list[Message]] = field(default_factory=list)  # as it was loaded or saved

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
        """It replaces only an earlier version of this very conversation."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, *self.messages]
        text = json.dumps(
            {"foretell_chat": _FORMAT, "messages": messages}, indent=2, ensure_ascii=False
        )
        with explained(f"cannot write {path}"):
            stored = _replaceable(path)
            if stored not in self.versions and stored != messages[: len(stored)]:
                raise ForetellError(
                    f"{path} holds another conversation; /load it, or choose another name"
                )
            _overwrite(path, f"{text}\n".encode(errors="backslashreplace"))
        self.versions.append(messages)

    @staticmethod
    def load(path: Path) -> "Transcript":
        match stored := _read(path):
            case [{"role": "system", "content": system}, *messages]:
                return Transcript(system, messages, versions=[stored])
        return Transcript(None, list(stored), versions=[stored])


def _read(path: Path) -> list[Message]:
    with explained(f"{path} is not a saved chat"):
        stored = json.loads(read_text(path.absolute()))
        if not isinstance(stored, dict) or stored.get("foretell_chat") != _FORMAT:
            raise ValueError(f'it lacks "foretell_chat": {_FORMAT}')
        messages = stored.get("messages")
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError('it needs "messages", each with a role and a text as its content')
    return messages


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _replaceable(path: Path) -> list[Message]:
    """The messages that saving there would replace. Anything but a saved chat is refused."""
    refusal = ForetellError(f"{path} holds something else; choose another name")
    if not path.exists():
        return []
    if not path.is_file():
        raise refusal
    try:
        return _read(path) if path.stat().st_size else []
    except ForetellError:
        raise refusal from None


def _overwrite(path: Path, data: bytes) -> None:
    """In place, which keeps the file's mode, owner and links. Until that is done, a whole copy
    lies beside it, so that neither a kill nor a full disk loses the chat."""
    real = path.resolve()
    with open(os.open(real, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # it is not emptied
        descriptor, name = tempfile.mkstemp(".copy", f"{real.name}.", real.parent)
        try:
            with open(descriptor, "wb") as copy:
                copy.write(data)
                copy.flush()
                os.fsync(descriptor)
        except OSError:
            os.unlink(name)
            raise
        with explained(f"cannot write {path}, and the chat is in {name}"):
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())
    os.unlink(name)
