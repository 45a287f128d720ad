import json

import pytest

from foretell.core.errors import ForetellError
from foretell.prompts.schema_files import read_schema

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}
NAMED = {"name": "city", "strict": True, "schema": SCHEMA}


@pytest.mark.parametrize(
    "given",
    [
        SCHEMA,
        NAMED,
        {"type": "json_schema", **NAMED},
        {"type": "json_schema", "json_schema": NAMED},
    ],
)
def test_a_schema_bare_or_as_openai_wraps_it(tmp_path, given):
    (tmp_path / "s.json").write_text("\ufeff" + json.dumps(given))
    assert read_schema(tmp_path / "s.json") == SCHEMA


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"city": "Lisbon"}', "s.json.*'city' is no keyword"),
        (json.dumps({"name": "f", "parameters": SCHEMA}), "is no keyword"),
        ('{"type": "Object"}', "s.json.*Object"),
        ("[]", "is an object"),
        ('{\n"type": object}', r"s\.json is not JSON.*line 2"),
    ],
)
def test_what_would_allow_any_answer_is_refused(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ForetellError, match=message):
        read_schema(tmp_path / "s.json")
