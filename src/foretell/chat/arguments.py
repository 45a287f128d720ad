"""The ways in which a call's arguments are written. Each can be read, written and enforced."""

import json
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple, Protocol

import regex

from foretell.chat import literals
from foretell.chat.literals import as_gemma, as_json
from foretell.chat.scanner import END, Malformed, Reading, Scanner, Sink, loosely
from foretell.chat.tools import Tool
from foretell.chat.values import GEMMA, JSON, PYTHON, Keys, Values
from foretell.text.lark import Lark, literal
from foretell.text.schemas import type_of


class Ending(NamedTuple):
    """Patterns for what follows a call's arguments."""

    first: str  # the format's next tag
    whole: str  # enough of the format that it cannot be part of a value


class Syntax(Protocol):
    def start(self, ending: Ending) -> str:
        """A pattern for how they begin."""

    def read(
        self, scanner: Scanner, sink: Sink, tool: Tool | None, ending: Ending
    ) -> Reading[None]:
        """Passes them on as JSON."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


class Json:
    """`{"port": "Brest"}`"""

    def start(self, ending: Ending) -> str:
        return r"\s*+\{"

    def read(
        self, scanner: Scanner, sink: Sink, tool: Tool | None, ending: Ending
    ) -> Reading[None]:
        yield from literals.read_value(scanner, sink)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_json(arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f'"{{" {Values(lark, tool, JSON).arguments(JSON.keys, ", ")} "}}"'


class Gemma(Json):
    """`{port:<|"|>Brest<|"|>}`"""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_gemma(arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f'"{{" {Values(lark, tool, GEMMA).arguments(GEMMA.keys, ",")} "}}"'


class Python:
    """`(port="Brest")`"""

    def start(self, ending: Ending) -> str:
        return r"\("

    def read(
        self, scanner: Scanner, sink: Sink, tool: Tool | None, ending: Ending
    ) -> Reading[None]:
        yield from scanner.expect(r"\(")
        yield from literals.read_items(scanner, sink, "(", keyed=True)

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = (
            f"{key}={repr(value) if isinstance(value, bool | None) else as_json(value)}"
            for key, value in arguments.items()
        )
        return f"({', '.join(written)})"

    def rule(self, lark: Lark, tool: Tool) -> str:
        keys = Keys("", "=", r"/\w+/")
        return f'"(" {Values(lark, tool, PYTHON).arguments(keys, ", ")} ")"'


@dataclass(frozen=True)
class Tagged:
    """Each argument between tags. A string has no quotes, so only the schema tells 3 from "3"."""

    before: str  # with $key, and perhaps $string, which says whether the value is one
    after: str

    def start(self, ending: Ending) -> str:
        return f"(?:{loosely(self.before.partition('$')[0])}|{ending.first})"

    def read(
        self, scanner: Scanner, sink: Sink, tool: Tool | None, ending: Ending
    ) -> Reading[None]:
        separator, unseen = "{", dict(tool.types if tool else {})
        while opener := (yield from scanner.match(loosely(self.before))):
            if self.before.endswith("\n"):
                yield from scanner.match(r"\n")
            key, marked = opener["key"].strip(), opener.groupdict().get("string")
            sink(f"{separator}{as_json(key)}: ")
            types = tool.types.get(key, set()) if tool and not marked else set()
            is_string, parts = marked == "true" or types == {"string"}, list[str]()
            unseen.pop(key, None)
            sink('"' * is_string)
            into = literals.escaping(sink) if is_string else parts.append
            yield from self._read_value(scanner, into, unseen, ending)
            sink('"' if is_string else as_json(_typed("".join(parts), types)))
            separator = ", "
        yield from scanner.expect(f"(?={ending.first})")
        sink("{}" if separator == "{" else "}")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self._opener(key, isinstance(value, str))
            + (value if isinstance(value, str) else as_json(value))
            + self.after
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, tool: Tool) -> str:
        return Values(lark, tool, JSON).arguments(self._keys(True), "", self._member)

    def _read_value(
        self, scanner: Scanner, sink: Sink, unseen: Container[str], ending: Ending
    ) -> Reading[None]:
        """A closing tag ends it only where the call goes on as it should. Where the model leaves
        that tag out, the end of the call does, or an argument that the tool still lacks."""
        newline = r"\n?" * self.after.startswith("\n")
        closed = rf"{regex.escape(self.after.strip())}(?={self.start(ending)}|\s*+{END})"
        opener = loosely(self.before).removeprefix(r"\s*+")
        pattern = rf"{newline}{closed}|\n?(?={ending.whole})|\n?(?P<opener>{opener})"
        while found := (yield from scanner.until(pattern, sink)):
            if not found["opener"]:
                return
            if found["key"].strip() in unseen:
                scanner.at -= len(found[0])
                return
            sink(found[0])
        raise Malformed

    def _member(self, values: Values, key: Callable[[Keys], str], schema: object) -> str:
        choices = []
        for each in values.variants(schema) or [{}]:
            if each.get("type") in ("string", None):
                choices.append(f"{key(self._keys(True))} {values.text(each, self.after)}")
            if each.get("type") != "string":
                value = values.variant(each)
                choices.append(f"{key(self._keys(False))} {value} {literal(self.after)}")
        return " | ".join(choices)

    def _keys(self, is_string: bool) -> Keys:
        before, _, after = self._opener("$key", is_string).partition("$key")
        return Keys(before, after, r'/[^<>"\n]+/')

    def _opener(self, key: str, is_string: bool) -> str:
        return Template(self.before).substitute(key=key, string=json.dumps(is_string))


def _typed(text: str, types: set[str]) -> object:
    """The value that the text spells, unless the schema would rather have the text itself."""
    scanner = Scanner()
    scanner.push(text + "\n", last=True)

    def whole() -> Reading[object]:
        value = yield from literals.read_whole(scanner)
        yield from scanner.expect(rf"\s*+{END}")
        return value

    with suppress(Malformed):
        try:
            next(whole())
        except StopIteration as done:
            kind = type_of(done.value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (fits or "string" not in types):
                return done.value
    return text
