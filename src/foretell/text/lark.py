"""Writing a grammar in llguidance's Lark, within bounds that its native compiler survives."""

import copy
import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from foretell.core.errors import ForetellError
from foretell.text.forcing import NO_FORCING
from foretell.text.schemas import MOST_DEPTH, Schema, bounded, longest_path, subschemas

ANY_TEXT = "/(?s:.*)/"
MOST_MEMBERS = 1000  # of one object, whose first bytes must fit one row of the parser
MOST_COUNT = 1000  # a larger bound on items or properties is only checked afterwards
_MOST_GROUPS = 1000  # in a user's grammar; the compiler recurses into each
_MOST_NAMES = 5000  # uses of its rules, each of which may be optional
_MOST_OPTIONAL = 1000  # parts of a pattern or grammar; a run of them compiles in quadratic time
_MOST_RULES = 20_000
_MOST_CHARACTERS = 1 << 21
_QUOTED = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/')  # or a comment
_OPTIONAL = re.compile(r"(?<![\\(])(?:[?*]|\{0*,|\|\))|\(\|")
_COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties")
# With free white space, a small model can write nothing else until it runs out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


def literal(text: str) -> str:
    """A lexeme for each character. The lexer is greedy and never backs up, so of two whole texts
    that begin alike it could follow the wrong one."""
    return " ".join(map(lexeme, text)) or lexeme("")


def lexeme(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(texts: Iterable[str]) -> str:
    """A terminal for any text that holds none of these."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(lexeme, texts))}) {ANY_TEXT})"


def searching(pattern: str) -> str | None:
    """A terminal for texts in which a schema's pattern is found. None if none can be built."""
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$\Z", pattern))
    inner = regex_to_lark(pattern[starts : len(pattern) - ends], "dw")
    terminal = f"{ANY_TEXT * (not starts)} /({inner})/ {ANY_TEXT * (not ends)}"
    return terminal if _is_simple(pattern) and _compiles(f"start: A\nA: {terminal}") else None


def has_format(text: str, name: str) -> bool:
    """By the grammar's own definition. A format that it does not know is only a note."""
    schema = {"type": "string", "format": name, "x-guidance": _JSON_OPTIONS}
    matcher = LLMatcher(_bytes(), json.dumps({"grammars": [{"json_schema": schema}]}), log_level=0)
    if matcher.get_grammar_warnings():
        return True
    data = list(json.dumps(text, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(data) == len(data)


@lru_cache(maxsize=1)
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _is_simple(text: str) -> bool:
    return len(_OPTIONAL.findall(text)) <= _MOST_OPTIONAL


def _checked(text: str) -> str:
    if not _is_simple(bounded(text)):
        raise ValueError(f"it has more than {_MOST_OPTIONAL} optional parts")
    return text


def _compiles(grammar: str) -> bool:
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


class Lark:
    """A grammar being written. Each method returns the name of a rule."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # by the text of a rule that is written only once
        self._others: list[dict[str, Any]] = []  # grammars that the rules refer to
        self._characters = 0

    def name(self) -> str:
        """For a rule that is referred to before it is defined."""
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules[name] = f"{name}{options}: {body}"
        self._characters += len(body)
        if len(self._rules) > _MOST_RULES or self._characters > _MOST_CHARACTERS:
            raise ForetellError("the schemas are too large to be enforced")
        return name

    def rule(self, body: str, options: str = "") -> str:
        if options + body not in self._names:
            self._names[options + body] = self.define(self.name(), body, options)
        return self._names[options + body]

    def terminal(self, body: str) -> str:
        """One lexeme, in which `&` and `~` may be used."""
        if (key := f"terminal {body}") not in self._names:
            name = self.name()
            self._names[key] = self.define(name, f"{name.upper()}\n{name.upper()}: {body}")
        return self._names[key]

    def choice(self, texts: Iterable[str]) -> str:
        return self.terminal(" | ".join(map(lexeme, texts)))

    def any_text(self) -> str:
        return self.rule(ANY_TEXT)

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.rule(f"{ANY_TEXT} {literal(end)}", "[lazy]")

    def any_order(self, required: list[str], optional: list[str], other: str, between: str) -> str:
        """Members in any order, each at most once, and any number of `other` among them.

        A rule's parameter has a bit for each of the first 64 members that has come. Any later
        member is like `other`.
        """
        members = [*required, *optional]
        if len(members) > MOST_MEMBERS:
            raise ForetellError(f"an object of over {MOST_MEMBERS} properties cannot be enforced")
        counted, free = members[:64], " | ".join(filter(None, [*members[64:], other]))
        if not counted:
            return self.rule(f"(({free}) ({literal(between)} ({free}))*)?" if free else '""')
        name = self.name()
        choices = [
            f"{self.rule(member)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(counted)
        ]
        choices += [f"{self.rule(free)} {name}_rest::_"] if free else []
        may_end = f"%if is_ones([0:{min(len(required), 64)}])" if required else ""
        may_go_on = "" if free else f"%if not(is_ones([0:{len(counted)}]))"
        rest = f'{name}_rest::_: "" {may_end} | {literal(between)} {name}::_ {may_go_on}'
        self.define(name, f"{' | '.join(choices)}\n{rest}", "::_")
        return self.rule(f"{name}::0" + ' | ""' * (not required))

    def json(self, schema: Schema) -> str:
        """For a schema that a Validator has taken. What cannot be enforced is left out."""
        own = copy.deepcopy(dict(schema))
        for part in subschemas(own):
            if "pattern" in part and not _compiles(_json({"pattern": part["pattern"]})):
                del part["pattern"]
            for key in _COUNTS:  # the compiler writes out a rule for each item
                if part.get(key, 0) > MOST_COUNT:
                    del part[key]
            if len({*part.get("properties", ()), *part.get("required", ())}) > MOST_MEMBERS:
                raise ValueError(f"an object has more than {MOST_MEMBERS} properties")
        return self._refer(json.loads(_json(own))["grammars"][0])

    def scalar(self, schema: Schema) -> str:
        """A JSON string or number. If its bounds cannot be enforced, any of its type."""
        grammar = _json(schema)
        if grammar not in self._names:
            plain = len(schema) == 1 or not _compiles(bounded(grammar))
            chosen = _json({"type": schema["type"]}) if plain else grammar
            self._names[grammar] = self._refer(json.loads(chosen)["grammars"][0])
        return self._names[grammar]

    def regex(self, pattern: str) -> str:
        return self._refer(*json.loads(LLMatcher.grammar_from_regex(_checked(pattern)))["grammars"])

    def grammar(self, text: str) -> str:
        """From GBNF or Lark. The compiler recurses through its rules, as through a schema."""
        lark: str = any_to_lark(_checked(text))
        if re.search(r"%\s*(json|lark)", lark):
            raise ValueError("a grammar cannot hold a schema or another grammar")
        if lark.count("\n") > MOST_DEPTH:
            raise ValueError(f"it has more than {MOST_DEPTH} lines")
        bare = _QUOTED.sub(" ", lark)
        if bare.count("(") + bare.count("[") > _MOST_GROUPS:
            raise ValueError(f"it has more than {_MOST_GROUPS} groups")
        if len(re.findall(r"\w+", bare)) > _MOST_NAMES:
            raise ValueError(f"it uses names more than {_MOST_NAMES} times")
        return self._refer({"lark_grammar": lark})

    def finish(self, start: str) -> str:
        below = {
            name: set(re.findall(r"\br\d+", _QUOTED.sub("", rule))) - {name}
            for name, rule in self._rules.items()
        }
        if longest_path(below) > MOST_DEPTH:
            raise ForetellError(f"the schemas may nest more than {MOST_DEPTH} rules deep")
        text = "\n".join([NO_FORCING, f"start: {start}", *self._rules.values()])
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._others]})

    def _refer(self, grammar: dict[str, Any]) -> str:
        self._others.append(grammar | {"name": f"g{len(self._others)}"})
        return self.rule(f"@{self._others[-1]['name']}")


def _json(schema: Schema) -> str:
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}]})
