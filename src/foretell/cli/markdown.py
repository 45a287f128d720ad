"""An answer as Markdown, rendered while it streams."""

from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from foretell.cli.terminal import visible, with_reasoning_shown
from foretell.core.results import Piece, Result
from foretell.text.markdown import parse, split_last_block


def show_markdown(pieces: Iterable[Piece]) -> Result:
    """Finished blocks are printed for good. Only the last is redrawn, as far as it fits."""
    console, text = Console(), ""
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=False)
    try:
        for piece in with_reasoning_shown(pieces):
            if piece.content:
                live.start()
                finished, text = split_last_block(text + visible(piece.content.replace("\r", "")))
                if finished:
                    console.print(_rendered(finished), "")
                lines = console.render_lines(_rendered(text), pad=False)
                live.update(SegmentLines(lines[2 - console.height :], new_lines=True), refresh=True)
    finally:
        live.stop()
        console.print(_rendered(text))
    assert piece.result
    return piece.result


def _rendered(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = parse(text)
    return markdown
