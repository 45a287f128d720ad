"""Markdown that is still being written."""

from itertools import chain

from markdown_it import MarkdownIt
from markdown_it.token import Token

# HTML and entities stay text: `List<int>` must not lose its end. No picture is ever fetched.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
PARSER.disable(["entity", "image", "reference"])


def parse(text: str) -> list[Token]:
    tokens = PARSER.parse(text)
    for token in chain.from_iterable(each.children or () for each in tokens):
        if token.type == "softbreak":  # models break the lines of a poem without marking them
            token.type = "hardbreak"
    return tokens


def split_last_block(text: str) -> tuple[str, str]:
    """An unfinished line cannot begin a block yet: "2" may become the next item of a list."""
    lines = text.split("\n")
    tokens = PARSER.parse("\n".join(lines[:-1]))
    start = max((token.map[0] for token in tokens if token.map and not token.level), default=0)
    return "\n".join(lines[:start]).strip("\n"), "\n".join(lines[start:])
