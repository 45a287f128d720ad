"""Every call format's grammar, against what the jsonschema library says of the same arguments."""

import json
import random
from functools import cache

import jsonschema
import pytest

from foretell.chat.chat import Chat
from foretell.chat.formats import FORMATS, HERMES, relatives
from foretell.chat.parser import Expectation, ReplyParser
from foretell.chat.tools import Offer
from foretell.core.errors import ForetellError
from foretell.core.results import text_of_kind
from foretell.text.lark import Lark
from foretell.text.tokenizer import Tokenizer

import actors

SYNTAXES = {repr(getattr(f.arguments, "before", type(f.arguments).__name__)): f for f in FORMATS}
each_syntax = pytest.mark.parametrize("format", SYNTAXES.values(), ids=SYNTAXES)
TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def shape(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


DEFS = {
    "Unit": {"enum": ["m", "mm"]},
    "Tree": shape(["n"], n=WHOLE, below={"type": "array", "items": {"$ref": "#/$defs/Tree"}}),
}
# A schema, values that fit it, and values that the grammar must forbid.
FIELDS = [
    (TEXT, ["", "7", 'a "b"\n<c>'], []),
    (TEXT | {"const": "read"}, ["read"], ["rea", "delete"]),
    (TEXT | {"pattern": "^(read|list)$"}, ["list"], ["delete", "lists"]),
    (TEXT | {"pattern": r"\d/"}, ["a1/b"], ["a/1"]),
    (TEXT | {"minLength": 2, "maxLength": 4}, ["éé", "abcd"], ["a", "abcde"]),
    ({"anyOf": [TEXT | {"enum": ["read", "nullify"]}, NULL]}, ["nullify", None], ["delete"]),
    ({"anyOf": [{"const": "all"}, WHOLE, {"type": "boolean"}]}, ["all", 12, False], ["some", 1.5]),
    ({"oneOf": [{"const": 1}, {"const": 12}, {"const": 1.5}]}, [1, 12, 1.5], [2]),
    ({"type": ["number", "null"], "minimum": 1}, [1, 2.5, None], [0, "a"]),
    ({"$ref": "#/$defs/Unit"}, ["m", "mm"], ["km"]),
    ({"allOf": [{"$ref": "#/$defs/Unit"}, {"enum": ["mm", "km"]}]}, ["mm"], ["m", "km"]),
    ({"$ref": "#/$defs/Tree"}, [{"below": [{"n": 2}], "n": 1}], [{"n": 1, "below": [{}]}]),
    ({"type": "array", "items": WHOLE, "maxItems": 2}, [[], [1], [1, 2]], [[1, 2, 3], ["a"]]),
    ({"type": "array", "minItems": 2}, [[1, "a"], [{"b": None}, [], True]], [[], [1]]),
    ({"type": "array", "prefixItems": [WHOLE, TEXT], "maxItems": 2}, [[1, "a"]], [["a", 1]]),
    ({"type": "object", "additionalProperties": WHOLE}, [{}, {"a": 1, "b": 2}], [{"a": "b"}]),
    (shape(a=WHOLE) | {"additionalProperties": TEXT}, [{"ab": "c", "a": 1}], [{"a": "c"}]),
    (shape(), [{"any": ["thing"]}], [7]),
]


@cache
def model():
    words = Tokenizer("words", actors.words())
    return words, Chat(words, len(words.inner), frozenset([257])).grammars


def grammar_of(format, schema, choice="required"):
    """A function that says whether the grammar takes some arguments."""
    words, grammars = model()
    offer, lark = Offer.read([{"name": "f", "parameters": schema}], choice, None), Lark()
    compiled = grammars.compile(lark, format.rule(lark, offer, triggered=False))

    def takes(arguments):
        text = format.write([("f", arguments)])
        tokens, matcher = words.encode(text, special=False), compiled.start.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        parser = ReplyParser(Expectation(formats=relatives(format), offer=offer))
        read = json.loads(text_of_kind("arguments", parser.push(text, last=True)))
        assert (read, parser.fault) == (arguments, None)
        return True

    return takes


@each_syntax
def test_arguments_in_any_order_are_taken_exactly_when_they_fit(format):
    chance = random.Random(0)
    fields = {f"p{n}": field for n, field in enumerate(FIELDS)}
    required = chance.sample(sorted(fields), 3)
    schema = shape(required, **{key: field[0] for key, field in fields.items()}) | {"$defs": DEFS}
    takes, fits = grammar_of(format, schema), jsonschema.Draft202012Validator(schema).is_valid
    for key, (_, right, wrong) in fields.items():
        for value in (*right, *wrong):
            keys = list(dict.fromkeys([*required, key, *chance.sample(sorted(fields), 4)]))
            chance.shuffle(keys)
            arguments = {each: chance.choice(fields[each][1]) for each in keys} | {key: value}
            assert takes(arguments) == fits(arguments) == (value in right), (key, value)
            del arguments[chance.choice(required)]
            assert not takes(arguments)


@each_syntax
@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
def test_the_arguments_may_be_one_of_several_objects(format, keyword):
    home = shape(["kind", "code"], kind={"const": "home"}, code=TEXT)
    locker = shape(["kind", "box"], kind={"const": "locker"}, box=WHOLE)
    either = {"properties": {"note": TEXT}, keyword: [{"$ref": "#/$defs/home"}, locker]}
    takes = grammar_of(format, {"$ref": "#/$defs/it", "$defs": {"it": either, "home": home}})
    assert takes({"box": 12, "note": "1", "kind": "locker"})
    assert takes({"kind": "home", "code": "29200"})
    assert not takes({})
    assert not takes({"kind": "home", "box": 12})


@each_syntax
def test_an_open_object_takes_any_key_and_a_wide_one_any_order(format):
    assert grammar_of(format, {"type": "object"})({"x": [1], "y": "z"})
    takes = grammar_of(format, shape(["p99"], **{f"p{n}": WHOLE for n in range(100)}))
    assert takes({f"p{n}": n for n in reversed(range(100))})
    assert not takes({"p0": 1})
    assert not takes({"p99": 1, "q": 1})


def test_a_sloppy_schema_guides_a_call_that_is_not_held_to_it():
    sloppy = shape(a={"type": "str", "required": True}, b=WHOLE, c={"$ref": "#/nowhere"})
    takes = grammar_of(HERMES, sloppy | {"type": "dict"}, "auto")
    assert takes({"c": [], "a": "x", "b": 1})
    assert not takes({"b": "x"})
    with pytest.raises(ForetellError, match=r"schema of the tool 'f' is not valid: at \$"):
        grammar_of(HERMES, sloppy)


def test_alternatives_that_multiply_are_left_to_the_check():
    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    assert grammar_of(HERMES, {"allOf": pairs})({f"a{n}": n for n in range(40)})


@each_syntax
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_too_wide_or_deep_for_the_compiler_is_refused(format, choice):
    with pytest.raises(ForetellError, match="1000 properties"):
        grammar_of(format, shape(**{f"p{n}": {} for n in range(1001)}), choice)
    links = {str(n): shape(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(500)} | {"500": WHOLE}
    with pytest.raises(ForetellError, match="deep"):
        grammar_of(format, {"$ref": "#/$defs/0", "$defs": links}, choice)
