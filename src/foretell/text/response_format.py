"""A request's `response_format`: its grammar, and the check of the answer that follows it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from foretell.core import checks
from foretell.core.errors import AnswerError, cause_of, explained
from foretell.text.lark import Lark
from foretell.text.schemas import Schema, bounded
from foretell.text.validation import Validator


@dataclass(frozen=True)
class ResponseFormat:
    write: Callable[[Lark], str]
    decode: Callable[[str], object] | None = None  # a whole answer; it raises AnswerError

    @staticmethod
    def read(given: Any) -> "ResponseFormat | None":
        """None for free text."""
        if hasattr(given, "model_json_schema"):
            with explained(f"{given!r} has no JSON schema"):
                return _json(given.model_json_schema(), given.model_validate_json)
        if not isinstance(given, Mapping | list | str | int | float | None):
            from pydantic import TypeAdapter

            with explained(f"response_format has no JSON schema as {given!r}"):
                adapter = given if isinstance(given, TypeAdapter) else TypeAdapter(given)
                return _json(adapter.json_schema(), adapter.validate_json)
        match given:
            case None | {"type": "text"}:
                return None
            case (
                {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}
                | {"type": "json_object", "schema": Mapping() as schema}  # llama.cpp's spelling
            ):
                return _json(schema)
            case {"type": "json_object"}:
                return _json({"type": "object"})
            case {"type": "regex", "regex": str(pattern)}:
                return ResponseFormat(lambda lark: lark.regex(pattern))
            case {"type": "choice", "choice": [_, *_] as texts} if all(
                isinstance(text, str) for text in texts
            ):
                with explained("the response_format is not valid"):
                    bounded(" ".join(texts))
                return ResponseFormat(lambda lark: lark.choice(texts))
            case {"type": "grammar", "grammar": str(text)}:
                return ResponseFormat(lambda lark: lark.grammar(text))
        kinds = '"text", "json_object", "json_schema", "regex", "choice" or "grammar"'
        raise checks.refusal("response_format", f"of the type {kinds}, with its field", given)

    def rule(self, lark: Lark) -> str:
        with explained("the response_format is not valid"):
            return self.write(lark)


def schema_format(schema: object) -> dict[str, Any]:
    with explained("the schema is not JSON"):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _json(schema: Schema, load: Callable[[str], object] = json.loads) -> ResponseFormat:
    validator = Validator(schema, "the schema of response_format")
    decode = partial(_decoded, validator, load)
    return ResponseFormat(lambda lark: lark.json(validator.schema), decode)


def _decoded(validator: Validator, load: Callable[[str], object], answer: str) -> object:
    try:
        if not (problem := validator.violation(json.loads(answer))):
            return load(answer)
    except (json.JSONDecodeError, RecursionError):
        problem = "it ends before its JSON is whole"
    except ValueError as error:  # from a pydantic class's own validators
        problem = cause_of(error)
    raise AnswerError(f"the model's answer does not fit response_format: {problem}")
