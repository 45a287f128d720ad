"""Parsers from arguments written as JSON, as Python or in Gemma's syntax, to JSON."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from foretell.chat.scanner import END, Malformed, Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'

_MOST_DEPTH = 64
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = regex.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CLOSERS = {"{": r"\}", "[": r"\]", "(": r"\)"}
# What ends each kind of string, or begins an escape. Templates leave apostrophes unescaped.
_STRING_ENDS = {
    '"': r'"|\\',
    "'": r"'(?=\s*+[,:)\]}])|\\",
    '"""': r'"""|\\',
    GEMMA_QUOTE: regex.escape(GEMMA_QUOTE),
}
_QUOTE = rf"""\s*+(\"\"\"|"(?=[^"]|"[^"])|'|{regex.escape(GEMMA_QUOTE)})"""
_HEX = "[0-9a-fA-F]"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """For the inside of a JSON string."""
    return lambda text: sink(as_json(text)[1:-1])


def as_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(as_gemma, value)) + "]" if isinstance(value, list) else as_json(value)


def read_value(scanner: Scanner, sink: Sink, depth: int = 0) -> Reading[None]:
    """Streams one value as JSON. If the text breaks off, the output is not valid JSON."""
    if quote := (yield from scanner.match(_QUOTE)):
        yield from _read_string(scanner, quote[1], sink)
    elif depth < _MOST_DEPTH and (opener := (yield from scanner.match(r"\s*+([{\[(])"))):
        yield from read_items(scanner, sink, opener[1], depth + 1, keyed=opener[1] == "{")
    else:
        word = (yield from scanner.expect(rf"\s*+([\w.+-]++)(?=[^{END}])"))[1]
        if word.lower() not in _WORDS and not _NUMBER.fullmatch(word):
            raise Malformed
        sink(_WORDS.get(word.lower(), word))


def read_items(
    scanner: Scanner, sink: Sink, opener: str, depth: int = 0, *, keyed: bool
) -> Reading[None]:
    """From after the opening bracket."""
    sink("{" if keyed else "[")
    first = True
    while not (yield from scanner.match(rf"\s*+,?\s*+{_CLOSERS[opener]}")):
        if not first:
            yield from scanner.expect(r"\s*+,")
            sink(", ")
        if keyed:
            sink(as_json((yield from read_key(scanner))) + ": ")
        yield from read_value(scanner, sink, depth)
        first = False
    sink("}" if keyed else "]")


def read_key(scanner: Scanner) -> Reading[str]:
    """Quoted or not, with its colon or equals sign."""
    if bare := (yield from scanner.match(r"""\s*+([^\s"'<:=,{}()][^"<:=,{}()\n]*+)[:=]""")):
        return bare[1].rstrip()
    key = yield from read_whole(scanner)
    yield from scanner.expect(r"\s*+:")
    return str(key)


def read_whole(scanner: Scanner) -> Reading[Any]:
    parts: list[str] = []
    yield from read_value(scanner, parts.append)
    try:
        return json.loads("".join(parts))
    except ValueError:  # an integer of thousands of digits
        raise Malformed from None


def _read_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    sink('"')
    while (found := (yield from scanner.until(_STRING_ENDS[quote], escaping(sink)))) is not None:
        if found[0] != "\\":
            sink('"')
            return
        if escape := (yield from scanner.match(rf'u{_HEX}{{4}}|["\\/bfnrt]')):
            sink("\\" + escape[0])
        elif code := (yield from scanner.match(rf"x({_HEX}{{2}})|U(000{_HEX}{{5}})")):
            sink(json.dumps(chr(int(code[1] or code[2], 16)))[1:-1])
        else:  # as in Python, a backslash before anything else is itself
            sink("'" if (yield from scanner.match("'")) else "\\\\")
    raise Malformed
