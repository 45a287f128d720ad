"""Checks a finished value against its JSON schema, for all that a grammar cannot enforce.

It runs on the scheduler's thread, so it has a time limit. Python's `re` cannot be interrupted, so
the keywords that match patterns use `regex` in its place.
"""

import json
import re
import textwrap
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import jsonschema
import regex
from jsonschema import ValidationError, validators
from referencing import Registry

from foretell.core.errors import cause_of, explained
from foretell.text.lark import has_format
from foretell.text.schemas import Schema, bounded, check_depth, subschemas

_MOST_SECONDS = 0.5  # of CPU time for one value; an answer of 100 kB takes a tenth of that
_MOST_PATTERN_NODES = 100_000  # in one schema; `regex` writes out each repeat, in 300 bytes a node
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
_NOTES = {"title", "description", "default", "examples", "definitions", "deprecated"}
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\\[])+\]|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)

Errors = Iterator[ValidationError]


class Validator:
    """Refuses a schema that no value could be checked against. `what` names it in that message."""

    def __init__(self, schema: Schema, what: str) -> None:
        with explained(f"{what} is not valid"):
            text = bounded(json.dumps(schema))
            self._draft, self.schema, self._patterns = _read(text)

    def violation(self, value: object) -> str | None:
        """Where and how the value breaks the schema, if it does."""
        keywords = _Keywords(self._patterns).for_draft(self._draft)
        checker = validators.extend(self._draft, keywords)(self.schema, registry=Registry())
        try:
            error = next(checker.iter_errors(value), None)
        except TimeoutError:
            return "checking it takes too long"
        except (RecursionError, ValueError) as failure:
            return f"it cannot be checked: {cause_of(failure)}"
        return error and f"at {error.json_path}, {textwrap.shorten(error.message, 300)}"


@lru_cache(maxsize=128)  # an agent sends the same tools at every turn
def _read(text: str) -> tuple[Any, Schema, dict[str, Any]]:
    """The schema's draft, the schema as it is checked, and its compiled patterns."""
    schema = json.loads(text)
    check_depth(schema)
    draft = _draft_of(schema)
    if not schema.keys() & draft.VALIDATORS.keys() and (
        unknown := [key for key in schema if key not in _NOTES and not key.startswith("$")]
    ):
        hint = '; pass what is under "schema"' * ("schema" in unknown)
        raise ValueError(f"{unknown[0]!r} is no keyword of JSON Schema, and it has none{hint}")
    parts = list(subschemas(schema))
    for part in parts:
        part.pop("$schema", None)  # which would switch to a validator that has no time limit
        if part.get("nullable") is True and isinstance(part.get("type"), str):  # OpenAPI's
            part["type"] = [part["type"], "null"]
    patterns = {each for part in parts for each in part.get("patternProperties", ())}
    if patterns and any("unevaluatedProperties" in part for part in parts):
        raise ValueError("unevaluatedProperties cannot be checked beside patternProperties")
    patterns |= {part["pattern"] for part in parts if "pattern" in part}
    if sum(map(_written_out, patterns)) > _MOST_PATTERN_NODES:
        raise ValueError(f"its patterns repeat to more than {_MOST_PATTERN_NODES} characters")
    return draft, schema, {each: regex.compile(each, cache_pattern=False) for each in patterns}


def _draft_of(schema: Schema) -> Any:
    """The draft that it names, or else the newest in which it is valid."""
    problems = []
    drafts: list[Any] = [validators.validator_for(schema, _DRAFTS[0]), *_DRAFTS]
    for draft in dict.fromkeys(drafts):
        if not (error := next(draft(draft.META_SCHEMA).iter_errors(schema), None)):
            return draft
        problems.append(f"at {error.json_path}, {textwrap.shorten(error.message, 300)}")
    raise ValueError(problems[0])


def _written_out(pattern: str) -> int:
    """About how long the pattern is with each of its repeats written out."""
    if re.search(r"\(\?(#|[a-zA-Z0-9]*x)", pattern):  # where a bracket may be only a comment
        raise ValueError("a pattern cannot have comments")
    groups, last = [0], 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
        elif token[1]:
            groups[-1] += last * int(token[1])
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


class _Keywords:
    """The keywords of one check, which share its deadline."""

    def __init__(self, patterns: dict[str, Any]) -> None:
        self._patterns = patterns
        self._deadline = time.thread_time() + _MOST_SECONDS

    def for_draft(self, draft: Any) -> dict[str, Callable[..., Errors]]:
        own = {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": partial(self._additional, draft),
            "uniqueItems": _unique_items,
            "multipleOf": _multiple_of,
            "format": _format,
        }
        return {key: partial(self._timed, check) for key, check in (draft.VALIDATORS | own).items()}

    def _seconds_left(self) -> float:
        if (seconds := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return seconds

    def _timed(self, check: Callable[..., Errors], *arguments: object) -> Errors:
        self._seconds_left()
        return check(*arguments)

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(self._patterns[pattern].search(text, timeout=self._seconds_left()))

    def _pattern(self, checker: Any, pattern: str, value: object, schema: Schema) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, checker: Any, by: Schema, value: object, _: Schema) -> Errors:
        for key, item in value.items() if isinstance(value, dict) else ():
            for pattern, schema in by.items():
                if self._matches(pattern, key):
                    yield from checker.descend(item, schema, path=key)

    def _additional(
        self, draft: Any, checker: Any, allowed: object, value: object, schema: Schema
    ) -> Errors:
        if isinstance(value, dict):
            patterns = schema.get("patternProperties", ())
            rest = {
                k: v for k, v in value.items() if not any(self._matches(p, k) for p in patterns)
            }
            declared = {"properties": schema.get("properties", {})}
            yield from draft.VALIDATORS["additionalProperties"](checker, allowed, rest, declared)


def _unique_items(checker: Any, unique: bool, value: object, schema: Schema) -> Errors:
    """The library compares every pair of objects."""
    if unique and isinstance(value, list):
        items = json.loads(json.dumps(value), parse_float=_whole_if_possible)
        if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
            yield ValidationError(f"{value!r} has non-unique elements")


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _multiple_of(checker: Any, step: float, value: object, schema: Schema) -> Errors:
    """In decimal, as it was written: in binary, 0.3 is no multiple of 0.1."""
    if checker.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _format(checker: Any, name: str, value: object, schema: Schema) -> Errors:
    if isinstance(value, str) and not has_format(value, name):
        yield ValidationError(f"{value!r} is not a {name!r}")
