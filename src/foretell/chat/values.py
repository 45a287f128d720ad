"""Grammar rules for the values that a tool's schema allows, in each notation that calls use.

An object's members may come in any order, since a model that had passed over an optional one could
otherwise not write it at all. What is not enforced here is checked once the call is whole.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from foretell.chat.literals import GEMMA_QUOTE, as_gemma, as_json
from foretell.chat.tools import Tool
from foretell.text.lark import MOST_COUNT, Lark, lexeme, literal, searching, without
from foretell.text.schemas import Schema
from foretell.text.variants import Variants

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LIMITS = ("minLength", "maxLength", "pattern", "format")
_WORDS: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
_OBJECT = ("object", None)
_OPENING = {"patternProperties", "if", "dependentSchemas", "dependencies"}  # may add properties


class Keys(NamedTuple):
    """How a member's key is written."""

    before: str
    after: str
    pattern: str  # for a key that the schema does not name
    spell: Callable[[str], str] = str

    def named(self, key: str) -> str:
        return lexeme(self.before + self.spell(key) + self.after)

    @property
    def unnamed(self) -> str:
        return f"{lexeme(self.before)} {self.pattern} {lexeme(self.after)}"


@dataclass(frozen=True)
class Notation:
    keys: Keys
    between: str
    write: Callable[[object], str] = as_json
    quote: str | None = None  # around a string that has no escapes
    capitals: bool = False  # True, False and None will do too


JSON = Notation(
    Keys('"', '": ', r'/([^"\\\x00-\x1f]|\\["\\nt])*/', lambda key: as_json(key)[1:-1]), ", "
)
PYTHON = Notation(JSON.keys, ", ", capitals=True)
GEMMA = Notation(Keys("", ":", r"/[\w$.-]+/"), ",", as_gemma, GEMMA_QUOTE)


class Values:
    """Writes the rules for one tool. Each method returns a rule's name or body."""

    def __init__(self, lark: Lark, tool: Tool, notation: Notation) -> None:
        self._lark = lark
        self._notation = notation
        self._root = tool.schema
        self._names: dict[str, str] = {}  # by the schema's text
        self._waiting: list[tuple[str, object]] = []  # so that no depth of schema recurses
        self.variants = Variants(tool.schema).of

    def arguments(self, keys: Keys, between: str, member: "Member | None" = None) -> str:
        """All of them, without any brackets."""
        objects = [each for each in self.variants(self._root) if each.get("type") in _OBJECT]
        rules = [self._members(each, keys, between, member) for each in objects or [{}]]
        while self._waiting:
            name, schema = self._waiting.pop()
            choices = [self.variant(each) for each in self.variants(schema)]
            self._lark.define(name, " | ".join(dict.fromkeys(choices)) or self._anything())
        return self._lark.rule(" | ".join(rules))

    def variant(self, schema: Schema) -> str:
        lark, notation, kind = self._lark, self._notation, schema.get("type")
        if kind == "string" and notation.quote:
            return f"{lexeme(notation.quote)} {self.text(schema, notation.quote)}"
        if values := schema.get("enum") or _WORDS.get(str(kind)):
            words = [each for each in values if notation.capitals and isinstance(each, bool | None)]
            return lark.choice([*map(notation.write, values), *map(repr, words)])
        match kind:
            case "object":
                nested = schema if schema.get("properties") else _without(schema, "properties")
                return f'"{{" {self._members(nested, notation.keys, notation.between)} "}}"'
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "string" | "integer" | "number":
                keys = ("type", *(_LIMITS if kind == "string" else _BOUNDS))
                return lark.scalar({key: schema[key] for key in keys if key in schema})
        return self._anything()

    def text(self, schema: Schema, end: str) -> str:
        """A string with no quotes or escapes, and the `end` that closes it."""
        lark, tag = self._lark, end.strip()
        if "enum" in schema:
            return lark.choice(value + end for value in schema["enum"])
        terms = []
        if isinstance(pattern := schema.get("pattern"), str) and (found := searching(pattern)):
            terms.append(f"({found})")
        least, most = _count(schema, "minLength"), _count(schema, "maxLength")
        if least or most is not None:
            terms.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
        if not terms:
            return f"{lark.text_through(tag)} {literal(end.partition(tag)[2])}"
        return lark.terminal(f"({' & '.join(terms)} & {without([tag])}) {lexeme(end)}")

    def _value(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._lark.name()
            self._waiting.append((self._names[key], schema))
        return self._names[key]

    def _members(
        self, schema: Schema, keys: Keys, between: str, member: "Member | None" = None
    ) -> str:
        """An object that lists its properties has no others, unless it says so."""
        lark = self._lark
        is_closed = "properties" in schema and not schema.keys() & _OPENING
        others = schema.get("additionalProperties", not is_closed)
        others = True if "patternProperties" in schema else others
        required = set(schema.get("required", ()))
        named = dict.fromkeys(sorted(required), others or True) | dict(schema.get("properties", {}))

        def written(key: Callable[[Keys], str], value: object) -> str:
            return member(self, key, value) if member else f"{key(keys)} {self._value(value)}"

        def unnamed(keys: Keys) -> str:
            taken = " | ".join(map(keys.named, named))
            return lark.terminal(f"({keys.unnamed}) & ~({taken})" if named else keys.unnamed)

        rules = {
            name: written(partial(Keys.named, key=name), value)
            for name, value in named.items()
            if value is not False
        }
        return lark.any_order(
            [rule for name, rule in rules.items() if name in required],
            [rule for name, rule in rules.items() if name not in required],
            "" if others is False else written(unnamed, others),
            between,
        )

    def _items(self, schema: Schema) -> str:
        first, rest = schema.get("prefixItems"), schema.get("items", True)
        if isinstance(rest, list):  # a tuple before the 2020 draft
            first, rest = rest, schema.get("additionalItems", True)
        least, most = _count(schema, "minItems") or 0, _count(schema, "maxItems")
        items = list(map(self._value, first[:most])) if isinstance(first, list) else []
        between = literal(self._notation.between)
        if rest is False or (most is not None and most <= len(items)):
            return f" {between} ".join(items)
        item, may_be_empty = self._value(rest), not items and not least
        items = items or [item]
        high = "" if most is None else max(most, least) - len(items)
        counts = f"{max(least - len(items), 0)},{high}"
        more = "" if most == len(items) else f"({between} {item}){{{counts}}}"
        return f"({f' {between} '.join(items)} {more}){'?' * may_be_empty}"

    def _anything(self) -> str:
        """One rule, which refers only to itself and so adds no depth."""
        if "" not in self._names:
            lark = self._lark
            name = self._names[""] = lark.name()
            between = literal(self._notation.between)
            pair = f"{lark.terminal(self._notation.keys.unnamed)} {name}"
            kinds = ("string", "number", "boolean", "null")
            choices = [self.variant({"type": kind}) for kind in kinds]
            choices.append(f'"[" ({name} ({between} {name})*)? "]"')
            choices.append(f'"{{" ({pair} ({between} {pair})*)? "}}"')
            lark.define(name, " | ".join(choices))
        return self._names[""]


# Writes a member from the rule for its key and from its schema.
Member = Callable[[Values, Callable[[Keys], str], object], str]


def _count(schema: Schema, key: str) -> int | None:
    found = schema.get(key)
    return found if type(found) is int and 0 <= found <= MOST_COUNT else None


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}
