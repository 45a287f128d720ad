"""Tools' definitions in a form that the template passes on whole.

Many templates write a schema in their own words, and read only a plain `type`, `properties`,
`items` and `description`. Each tool is judged alone, so its text is the same in every prompt.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from foretell.chat.fidelity import words
from foretell.chat.formats import CallFormat
from foretell.chat.literals import as_json
from foretell.chat.probes import Probes
from foretell.chat.tools import Tool
from foretell.text.schemas import Schema, resolved, type_of

_REMEMBERED_TOOLS = 256  # an agent sends the same ones at every turn
_MOST_GROWTH = 4  # a plain form takes in no more once it has grown by this many times
_DEFINITIONS = ("$defs", "definitions")
_UNINFORMATIVE = ("title", "$schema", "$id", "$comment", *_DEFINITIONS)
_READ = ("type", "description", "properties", "required", "items", "enum", "nullable")
_TYPES = {"str": "string", "int": "number", "integer": "number", "float": "number"}
_TYPES |= {"bool": "boolean"}  # as templates that write Python or TypeScript name them


@dataclass(frozen=True)
class Listed:
    function: Mapping[str, Any] | None  # for the template, unless it refuses every form
    is_whole: bool


class Lister:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._remembered = lru_cache(_REMEMBERED_TOOLS)(self._listed)

    def listed(self, tool: Tool) -> Listed:
        return self._remembered(json.dumps(tool.function))

    def _listed(self, encoded: str) -> Listed:
        function = json.loads(encoded)
        if self._probes.needs_descriptions:
            function.setdefault("description", "")
        facts = _counted(" ".join(_facts([function.get("description"), function["parameters"]])))
        bare = {"name": function["name"], "description": ""}
        bare["parameters"] = {"type": "object", "properties": {}}
        usual = _counted(self._probes.listing(bare))
        best = None
        for form in _forms(function):
            if text := self._probes.listing(form):
                best = form
                if facts <= _counted(text) - usual:
                    return Listed(form, True)
        return Listed(best, False)


def instructions(tools: Sequence[Tool], format: CallFormat) -> str:
    """For a model whose template tells it of no tools."""
    example = format.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can use these tools:\n{_lines(tools)}\n\n"
        f"To use one, write a call in this form:\n{example}\n"
        "You will then be given its result. If you need no tool, answer as usual."
    )


def definitions(tools: Sequence[Tool]) -> str:
    """For a model whose template tells it only a part of these."""
    return f"The full definitions of some of your tools:\n{_lines(tools)}"


def _forms(function: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield function
    schema = function["parameters"]
    yield function | {"parameters": _Plain(schema).of(schema)}


def _lines(tools: Sequence[Tool]) -> str:
    return "\n".join(as_json(tool.function) for tool in tools)


def _counted(text: str) -> Counter[str]:
    return Counter(_TYPES.get(word, word) for word in map(str.lower, words(text)))


def _facts(value: Any) -> Iterator[str]:
    """What a model must be told of a schema: names, types, descriptions, choices and limits."""
    if isinstance(value, list):
        for each in value:
            yield from _facts(each)
    elif isinstance(value, dict):
        for key, each in value.items():
            if key in ("properties", *_DEFINITIONS) and isinstance(each, dict):
                yield from each if key == "properties" else ()
                yield from _facts(list(each.values()))
            elif key not in (*_UNINFORMATIVE, "$ref", "required"):
                yield from _facts(each)
    elif not isinstance(value, bool | None) and value not in ("object", "array", "null"):
        yield str(value)  # those left out may be written as brackets or a question mark


class _Plain:
    """Rewrites a schema so that each part has one `type`, and says the rest in its description."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = _MOST_GROWTH * len(json.dumps(root))

    def of(self, given: Any, within: frozenset[str] = frozenset()) -> dict[str, Any]:
        """`within` are the references that are being expanded."""
        schema = dict(given) if isinstance(given, Mapping) else {}
        if (reference := schema.get("$ref")) and str(reference) not in within and self._room > 0:
            target = resolved(schema, self._root)
            self._room -= len(json.dumps(target))
            if target:
                del schema["$ref"]
                return self.of({**target, **schema}, within | {reference})
        kinds = schema.get("type", [])
        kinds = list(kinds) if isinstance(kinds, list) else [kinds]
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(options := schema.get(key), list):
                others = [each for each in options if each != {"type": "null"}]
                schema |= {"nullable": True} if others != options else {}
                if len(others) == 1 and isinstance(others[0], Mapping):
                    del schema[key]
                    return self.of({**others[0], **schema}, within)
                schema[key] = [self.of(each, within) for each in others]
                kinds += [each["type"] for each in schema[key]]
        if isinstance(fields := schema.get("properties"), Mapping):
            schema["properties"] = {key: self.of(each, within) for key, each in fields.items()}
        if isinstance(schema.get("items"), Mapping):
            schema["items"] = self.of(schema["items"], within)
        plain, rest = _split(schema, kinds)
        # Alternatives within alternatives are quoted again at each level, which doubles them.
        said = as_json(rest) if rest and self._room > 0 else ""
        self._room -= len(said)
        return plain | {"description": f"{schema.get('description', '')} {said}".strip()}


def _split(schema: Schema, kinds: Sequence[object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that templates read, and the rest."""
    if not kinds:
        values = schema.get("enum")
        kinds = list(map(type_of, values)) if isinstance(values, list) else []
    kind = " or ".join(dict.fromkeys(str(each) for each in kinds if each != "null"))
    plain = {key: value for key, value in schema.items() if key in _READ}
    plain["type"] = kind or ("object" if schema.keys() & {"properties", "$ref"} else "any")
    plain |= {"nullable": True} if "null" in kinds else {}
    rest = {
        key: value
        for key, value in schema.items()
        if key not in (*_READ, *_UNINFORMATIVE) or (key == "enum" and kind != "string")
        if value is not None and (key, value) != ("additionalProperties", False)
    }
    return plain, rest
