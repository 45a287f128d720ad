"""The file that --schema names."""

import json
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError, explained
from foretell.prompts.files import name_of, read_text
from foretell.text.validation import Validator

_WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def read_schema(path: Path) -> dict[str, Any]:
    """A JSON Schema, bare or in one of OpenAI's wrappers."""
    name = name_of(path)
    with explained(f"{name} is not JSON"):
        given = json.loads(read_text(path))
    match given:
        case {"json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
            pass
        case {"schema": schema} if given.keys() <= _WRAPPER_KEYS:
            pass
        case _:
            schema = given
    if not isinstance(schema, dict):
        raise ForetellError(f"{name} is not a JSON Schema, which is an object")
    Validator(schema, f"the schema in {name}")  # which refuses a bad one before a model is loaded
    return schema
