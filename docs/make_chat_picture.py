"""Draws chat.svg from a real `foretell chat` in a pseudo-terminal. It needs the dev extra."""

import io
import re
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))
from terminals import Terminal  # noqa: E402

COLUMNS = 88
TURNS = ["Write a Python function that tells whether a word is a palindrome. Be brief.", "/stats"]


def color(name):
    return (
        f"#{name}" if len(name) == 6 and name != "yellow" else {"brown": "yellow"}.get(name, name)
    )


with tempfile.TemporaryDirectory() as state:
    terminal = Terminal(
        [sys.executable, "-m", "foretell", "chat"], COLUMNS, 40, XDG_STATE_HOME=state
    )
    with terminal.program:
        for turn in TURNS:
            terminal.enter(turn)

console = Console(record=True, width=COLUMNS, file=io.StringIO())
for row in range(terminal.screen.cursor.y + 1):
    line = Text()
    for cell in (terminal.screen.buffer[row][column] for column in range(COLUMNS)):
        line.append(cell.data, Style(color=color(cell.fg), bgcolor=color(cell.bg), bold=cell.bold))
    runs = Segment.simplify(line.render(console))
    console.print(Segments([*runs, Segment.line()]))
picture = console.export_svg(title="foretell chat")
# Without the font that rich would have a viewer fetch.
(DOCS / "chat.svg").write_text(re.sub(r"(?s)@font-face \{.*?\}", "", picture), encoding="utf-8")
