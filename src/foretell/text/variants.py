"""A JSON schema as a list of plain alternatives, with no reference or combinator at their top.

They allow every value that the schema does, and may allow more: `oneOf` is read as `anyOf`, and
what is malformed or too tangled allows anything.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from foretell.text.schemas import Schema, resolved, type_of

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_LEVELS = 32  # of combinators and references around one value
_STEPS_A_CHARACTER = 4  # of the root; ordinary schemas take well under one


class _Tangled(Exception):
    pass


class Variants:
    """Combinators multiply, so all the work on one root is limited by that root's size."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = _STEPS_A_CHARACTER * len(json.dumps(root))

    def of(self, schema: object) -> list[Schema]:
        """Each has one `type`, or else allows any. A `const` is an `enum` of one."""
        try:
            return [each for plain in self._plain(schema, 0) for each in _by_type(plain)]
        except _Tangled:
            return [{}]

    def _plain(self, schema: object, level: int) -> list[Schema]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if level > _MOST_LEVELS:
            raise _Tangled
        found = [self._spend(_own(schema))]
        for group in self._groups(schema):
            choices = [each for member in group for each in self._plain(member, level + 1)]
            found = [self._spend(_both(first, second)) for first in found for second in choices]
        return found

    def _groups(self, schema: Schema) -> Iterator[list[Any]]:
        """A value must fit one member of each."""
        if isinstance(schema.get("$ref"), str):
            yield [resolved(schema, self._root)]
        yield from ([each] for each in _listed(schema, "allOf"))
        yield from filter(None, (_listed(schema, "anyOf"), _listed(schema, "oneOf")))

    def _spend(self, schema: Schema) -> Schema:
        self._steps -= 1 + sum(len(schema.get(key, ())) for key in ("properties", "enum"))
        if self._steps < 0:
            raise _Tangled
        return schema


def _listed(schema: Schema, key: str) -> list[Any]:
    return list(found) if isinstance(found := schema.get(key), list | tuple) else []


def _own(schema: Schema) -> Schema:
    """Its own keywords, with `type`, `enum`, `required` and `properties` in one form each."""
    normal = ("type", "enum", "required", "properties", *_COMBINATORS)
    own = {key: value for key, value in schema.items() if key not in normal}
    types = _listed(schema, "type") or [schema.get("type")]
    if all(each in _TYPES for each in types):
        own["type"] = {*types, *["integer"] * ("number" in types)}
        own["type"] |= {"null"} if schema.get("nullable") is True else set()
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        own["enum"] = values
    if isinstance(schema.get("properties"), Mapping):
        own["properties"] = schema["properties"]
    own["required"] = [key for key in _listed(schema, "required") if isinstance(key, str)]
    return own


def _both(first: Schema, second: Schema) -> Schema:
    """Where they differ in another keyword, the first one's allows all that both do."""
    both = {**second, **first}
    both["required"] = list({*first.get("required", ()), *second.get("required", ())})
    if "type" in first and "type" in second:
        both["type"] = first["type"] & second["type"]
    if "enum" in first and "enum" in second:
        allowed = set(map(json.dumps, second["enum"]))
        both["enum"] = [value for value in first["enum"] if json.dumps(value) in allowed]
    if "properties" in first and "properties" in second:
        one, other = first["properties"], second["properties"]
        shared = {key: {"allOf": [one[key], other[key]]} for key in one if key in other}
        both["properties"] = {**one, **other, **shared}
    return both


def _by_type(schema: Schema) -> Iterator[Schema]:
    types = schema.get("type")
    if "enum" in schema:
        for kind in _TYPES if types is None else (each for each in _TYPES if each in types):
            if values := [value for value in schema["enum"] if type_of(value) == kind]:
                yield {**schema, "type": kind, "enum": values}
    elif types is not None:
        types = types - {"integer"} if "number" in types else types
        yield from ({**schema, "type": kind} for kind in _TYPES if kind in types)
    elif "properties" in schema or "items" in schema:
        yield {**schema, "type": "object" if "properties" in schema else "array"}
    else:
        yield schema
