import pytest

from foretell.core.errors import ForetellError
from foretell.text.schemas import MOST_DEPTH, check_depth


def chain(length, spell=lambda n: f"#/$defs/{n}", name=lambda n: {}, last=None):
    links = {str(n): {"items": {"$ref": spell(n + 1)}, **name(n)} for n in range(length)}
    end = last or {"type": "integer", **name(length)}
    return {"$ref": spell(0), "$defs": links | {str(length): end}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(1300),
        chain(400, last={"$ref": "#"}),
        chain(400, lambda n: f"#/%24defs/{n}"),
        chain(400, lambda n: f"#a{n}", lambda n: {"$anchor": f"a{n}"}),
        chain(400, lambda n: f"u{n}", lambda n: {"$id": f"u{n}"}),
    ],
)
def test_a_long_chain_of_references_is_refused_however_it_is_spelled(llm, schema):
    with pytest.raises(ForetellError, match=r"levels deep|ids and anchors"):
        llm.generate(
            "a", response_format={"type": "json_schema", "json_schema": {"schema": schema}}
        )


def test_the_deepest_allowed_schema_compiles(llm):
    schema = chain(MOST_DEPTH // 2 - 2)
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert llm.generate("a", max_tokens=2, **options).tokens


def test_wide_and_recursive_schemas_pass():
    leaves = {str(n): {"properties": {"a": {"$ref": "#/$defs/text"}}} for n in range(900)}
    tree = {"properties": {"children": {"items": {"$ref": "#/$defs/tree"}}}}
    defs = leaves | {"tree": tree, "text": {"type": "string"}}
    assert check_depth({"anyOf": [{"$ref": f"#/$defs/{n}"} for n in defs], "$defs": defs}) is None


@pytest.mark.parametrize(
    ("kind", "text", "named"),
    [
        ("regex", "a?" * 30_000, "optional parts"),
        (
            "grammar",
            "start: r0\n" + "".join(f"r{n}: {'(' * 25}r{n + 1}{')' * 25}\n" for n in range(590)),
            "groups",
        ),
        ("grammar", 'start: A\nB: "a"?\nA: ' + "B " * 30_000, "names"),
    ],
    ids=["optional parts", "groups", "names"],
)
def test_what_the_compiler_would_not_survive_is_refused(llm, kind, text, named):
    with pytest.raises(ForetellError, match=named):
        llm.generate("a", response_format={"type": kind, kind: text})


def test_a_huge_bound_on_items_is_not_written_out(llm):
    schema = {"type": "array", "maxItems": 10**12}
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert llm.generate("a", response_format=format, max_tokens=1).text.startswith("[")
