import http.server
import threading

import pytest

from foretell.core.errors import ForetellError
from foretell.text.validation import Validator

BACKTRACKS = "^(?=(a|aa)+$)"
NEARLY = "a" * 200 + "b"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}]),
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"pattern": r"^(?!x)\p{L}+$"}, "été", "xi"),
        ({"format": "date"}, "2024-02-28", "tomorrow"),
        ({"type": "string", "format": "file-path"}, "a b", 1),
        ({"type": "string", "nullable": True}, None, 1),
        ({"items": [{"type": "integer"}]}, [1, "a"], ["a"]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"patternProperties": {"^x": {"type": "null"}}}, {"xa": None, "y": 1}, {"xa": 1}),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, {"xa": 1}, {"y": 1}),
        ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", "type": "null"}}}, None, 1),
    ],
)
def test_what_a_grammar_misses_is_found(schema, right, wrong):
    validator = Validator(schema, "it")
    assert validator.violation(right) is None
    assert validator.violation(wrong).startswith("at $")


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKS}, NEARLY),
        ({"patternProperties": {BACKTRACKS: {}}}, {NEARLY: 1}),
        ({"additionalProperties": False, "patternProperties": {BACKTRACKS: {}}}, {NEARLY: 1}),
        ({"$ref": "#/x", "x": {"$schema": DRAFT_7, "pattern": BACKTRACKS}}, NEARLY),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, 1),
        ({"$ref": "#"}, 1),
    ],
)
def test_a_check_that_would_never_end_fails(schema, value):
    assert "check" in Validator(schema, "it").violation(value)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"name": "city", "strict": True, "schema": {"type": "object"}}, 'under "schema"'),
        ({"city": "string"}, "'city' is no keyword"),
        ({"properties": {"a": {"type": "str"}}}, r"properties\.a\.type"),
        ({"items": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"$ref": DRAFT_7}, "nothing is fetched"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "repeat"),
        ({"pattern": "("}, "missing"),
        ({"prefixItems": [{}] * 6000}, "5000 objects"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "unevaluated"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused(schema, named):
    with pytest.raises(ForetellError, match=named):
        Validator(schema, "it")


def test_a_remote_reference_is_never_fetched(llm):
    asked = []

    class Schemas(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Schemas) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        schema = {"not": {"$ref": f"http://127.0.0.1:{server.server_port}/a.json"}}
        try:
            with pytest.raises(ForetellError, match="nothing is fetched"):
                llm.generate("a", response_format={"type": "json_object", "schema": schema})
        finally:
            server.shutdown()
    assert not asked
