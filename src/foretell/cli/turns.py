"""The turns that a user types or pipes in."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from platformdirs.unix import Unix
from platformdirs.windows import Windows
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from foretell.core.system import IS_WINDOWS
from foretell.prompts.lines import read_lines


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def read_turns(commands: Sequence[str]) -> Iterator[str]:
    """From a pipe, each line is a turn. In a terminal, a paste is one turn."""
    if not is_interactive():
        yield from (line for _, line in read_lines(sys.stdin))
        return
    session = PromptSession[str](
        "> ",
        history=_history(),
        key_bindings=_keys(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        prompt_continuation="  ",
    )
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # which drops what has been typed
                if text := session.prompt().encode(errors="replace").decode().strip():
                    yield text


def _history() -> History:
    folders = Windows("foretell") if IS_WINDOWS else Unix("foretell")  # macOS too has ~/.local
    path = folders.user_state_path / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        if event.key_processor.input_queue:  # a paste, from a terminal that does not mark them
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys
