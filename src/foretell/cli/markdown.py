"""An answer as Markdown, rendered while it streams."""

from collections.abc import Iterable
from itertools import chain

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from foretell.cli.terminal import visible, with_reasoning_shown
from foretell.core.results import Piece, Result

# HTML and entities stay text: `List<int>` must not lose its end.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["entity", "reference"])


def show_markdown(pieces: Iterable[Piece]) -> Result:
    """Finished blocks are printed for good. Only the last is redrawn, as far as it fits."""
    console, text = Console(), ""
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=False)
    try:
        for piece in with_reasoning_shown(pieces):
            if piece.content:
                live.start()
                finished, text = _split_last_block(text + visible(piece.content.replace("\r", "")))
                if finished:
                    console.print(_rendered(finished), "")
                lines = console.render_lines(_rendered(text), pad=False)
                live.update(SegmentLines(lines[2 - console.height :], new_lines=True), refresh=True)
    finally:
        live.stop()
        console.print(_rendered(text))
    assert piece.result
    return piece.result


def _split_last_block(text: str) -> tuple[str, str]:
    """An unfinished line cannot begin a block yet: "2" may become the next item of a list."""
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    start = max((token.map[0] for token in tokens if token.map and not token.level), default=0)
    return "\n".join(lines[:start]).strip("\n"), "\n".join(lines[start:])


def _rendered(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in chain.from_iterable(each.children or () for each in markdown.parsed):
        if token.type == "softbreak":  # models break the lines of a poem without marking them
            token.type = "hardbreak"
    return markdown
