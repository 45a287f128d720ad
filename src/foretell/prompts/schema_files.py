"""The file that --schema names."""

import json
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from foretell.core.errors import ForetellError, explained
from foretell.prompts.files import name_of, read_text

_CONSTRAINTS = Draft202012Validator.VALIDATORS.keys()


def read_schema(path: Path) -> dict[str, Any]:
    """A JSON Schema, bare or in one of OpenAI's wrappers.

    JSON Schema ignores unknown keywords, so any other object would allow every answer.
    """
    name = name_of(path)
    with explained(f"{name} is not JSON"):
        given = json.loads(read_text(path))
    match given:
        case {"json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
            pass
        case {"schema": schema} if not given.keys() & _CONSTRAINTS:
            pass
        case _:
            schema = given
    if not isinstance(schema, dict):
        raise ForetellError(f"{name} is not a JSON Schema, which is an object")
    if schema and not schema.keys() & _CONSTRAINTS:
        raise ForetellError(
            f"{name} is not a JSON Schema: it has {', '.join(schema)[:200]}, "
            "and no keyword such as type or properties"
        )
    return schema
