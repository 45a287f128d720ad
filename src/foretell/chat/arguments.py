"""The ways in which a call's arguments are written. Each can be read, written and enforced."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import Template
from typing import Any, Protocol

import regex

from foretell.chat import literals
from foretell.chat.literals import GEMMA_QUOTE, as_gemma, as_json
from foretell.chat.scanner import END, Malformed, Reading, Scanner, Sink, loosely
from foretell.chat.tools import Schema, Tool, alternatives, properties, type_of
from foretell.text.grammar import Lark, literal
from foretell.text.schemas import resolved

_GEMMA_DEPTH = 6  # of a schema, below which any value will do


class Syntax(Protocol):
    def start(self, closer: str) -> str:
        """A pattern for how they begin. `closer` is the format's text after them."""

    def read(self, scanner: Scanner, sink: Sink, tool: Tool | None, closer: str) -> Reading[None]:
        """Passes them on as JSON."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def rule(self, lark: Lark, tool: Tool) -> str: ...


def _members(lark: Lark, schema: Schema, rules: Mapping[str, str], separator: str) -> str:
    """An object's members in the schema's order, of which only the required ones must come."""
    required = schema.get("required")
    first = later = '""'  # the rules for those that are left: with none before them, and with some
    for key, rule in reversed(list(rules.items())):
        optional = not (isinstance(required, list) and key in required)
        first = lark.rule(f"{rule} {later}" + f" | {first}" * optional)
        later = lark.rule(f"({literal(separator)} {rule}){'?' * optional} {later}")
    return first


def _json_rule(lark: Lark, schema: object, tool: Tool) -> str:
    shared = {key: tool.schema[key] for key in ("$defs", "definitions") if key in tool.schema}
    return lark.json({**shared, **(schema if isinstance(schema, Mapping) else {})})


class Json:
    """`{"port": "Brest"}`"""

    def start(self, closer: str) -> str:
        return r"\s*+\{"

    def read(self, scanner: Scanner, sink: Sink, tool: Tool | None, closer: str) -> Reading[None]:
        yield from literals.read_value(scanner, sink)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_json(arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        closed = {"additionalProperties": False} if "properties" in tool.schema else {}
        return lark.json({"type": "object", **closed, **tool.schema})


class Gemma(Json):
    """`{port:<|"|>Brest<|"|>}`"""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_gemma(arguments)

    def rule(self, lark: Lark, tool: Tool) -> str:
        string = lark.rule(f"{literal(GEMMA_QUOTE)} {lark.text_through(GEMMA_QUOTE)}")
        scalar = lark.json({"type": ["number", "boolean", "null"]})
        member = lark.rule(r'/[\w-]+/ ":" ' + (anything := lark.name()))
        any_object = lark.rule(f'"{{" ({member} ("," {member})*)? "}}"')
        any_array = lark.rule(f'"[" ({anything} ("," {anything})*)? "]"')
        lark.define(anything, f"{string} | {scalar} | {any_object} | {any_array}")

        def value(given: object, depth: int) -> str:
            schema = resolved(given, tool.schema) if depth else {}
            kind = schema.get("type")
            if isinstance(values := schema.get("enum"), list) or "const" in schema:
                return lark.choice(map(as_gemma, values or [schema.get("const")]))
            kinds = [{**schema, "type": each} for each in kind] if isinstance(kind, list) else ()
            if choices := kinds or alternatives(schema):
                return lark.rule(" | ".join(value(each, depth - 1) for each in choices))
            if kind == "array":
                item = value(schema.get("items"), depth - 1)
                return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
            if "properties" in schema:
                listed = sorted(properties(schema, tool.schema).items())  # as its template does
                rules = {
                    key: f"{literal(key + ':')} {value(each, depth - 1)}" for key, each in listed
                }
                return lark.rule(f'"{{" {_members(lark, schema, rules, ",")} "}}"')
            if kind in ("integer", "number", "boolean", "null"):
                return lark.json(schema)
            return {"string": string, "object": any_object}.get(str(kind), anything)

        return value({"type": "object", **tool.schema}, _GEMMA_DEPTH)


class Python:
    """`(port="Brest")`"""

    def start(self, closer: str) -> str:
        return r"\("

    def read(self, scanner: Scanner, sink: Sink, tool: Tool | None, closer: str) -> Reading[None]:
        yield from scanner.expect(r"\(")
        yield from literals.read_items(scanner, sink, "(", keyed=True)

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = (
            f"{key}={repr(value) if isinstance(value, bool | None) else as_json(value)}"
            for key, value in arguments.items()
        )
        return f"({', '.join(written)})"

    def rule(self, lark: Lark, tool: Tool) -> str:
        rules = {}
        for key, schema in properties(tool.schema, tool.schema).items():
            is_flag = tool.types_of(key) == {"boolean"}
            value = lark.choice(["True", "False"]) if is_flag else _json_rule(lark, schema, tool)
            rules[key] = f"{literal(key + '=')} {value}"
        return f'"(" {_members(lark, tool.schema, rules, ", ")} ")"'


@dataclass(frozen=True)
class Tagged:
    """Each argument between tags. A string has no quotes, so only the schema tells 3 from "3"."""

    before: str  # with $key, and perhaps $string, which says whether the value is one
    after: str

    def start(self, closer: str) -> str:
        return f"(?:{loosely(self.before.partition('$')[0])}|{loosely(closer.split()[0])})"

    def read(self, scanner: Scanner, sink: Sink, tool: Tool | None, closer: str) -> Reading[None]:
        # A closing tag ends a value only where the call goes on as it should.
        newline = r"\n?" * self.after.startswith("\n")
        end = rf"{newline}{regex.escape(self.after.strip())}(?={self.start(closer)}|\s*+{END})"
        separator = "{"
        while opener := (yield from scanner.match(loosely(self.before))):
            if self.before.endswith("\n"):
                yield from scanner.match(r"\n")
            key, marked = opener["key"].strip(), opener.groupdict().get("string")
            sink(f"{separator}{as_json(key)}: ")
            types = tool.types_of(key) if tool and not marked else set()
            is_string, parts = marked == "true" or types == {"string"}, list[str]()
            sink('"' * is_string)
            if not (
                yield from scanner.until(
                    end, literals.escaping(sink) if is_string else parts.append
                )
            ):
                raise Malformed
            sink('"' if is_string else as_json(_typed("".join(parts), types)))
            separator = ", "
        yield from scanner.expect(f"(?={loosely(closer.split()[0])})")
        sink("{}" if separator == "{" else "}")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self._opener(key, isinstance(value, str))
            + (value if isinstance(value, str) else as_json(value))
            + self.after
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, tool: Tool) -> str:
        rules = {}
        for key, schema in properties(tool.schema, tool.schema).items():
            is_string = "string" in (tool.types_of(key) or {"string"})
            values = resolved(schema, tool.schema).get("enum")
            if not is_string:
                value = f"{_json_rule(lark, schema, tool)} {literal(self.after)}"
            elif isinstance(values, list):
                value = lark.choice(f"{each}{self.after}" for each in values)
            else:
                tag = self.after.strip()
                value = f"{lark.text_through(tag)} {literal(self.after.partition(tag)[2])}"
            rules[key] = f"{literal(self._opener(key, is_string))} {value}"
        return _members(lark, tool.schema, rules, "")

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
