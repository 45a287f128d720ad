"""The tools of a Responses request, as the flat list of functions that a model is offered."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from foretell.core import checks
from foretell.core.errors import AnswerError, ForetellError
from foretell.server.encoding import Json

SEARCH = "tool_search"  # the function by which the model asks the client for more tools

_MOST_NAMESPACE_CHARACTERS = 256  # it may be repeated for each of its functions
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Address(NamedTuple):
    """A function as the client knows it."""

    namespace: str | None
    name: str


class Offered(NamedTuple):
    address: Address
    kind: Literal["function", "custom", "tool_search"] = "function"
    function: Json = {}  # noqa: RUF012
    format: Json | None = None  # a `response_format` that a custom tool's input must follow


class Toolbox:
    """The model knows a function by its own name, with its namespace if another has that too."""

    def __init__(self, tools: Sequence[Json]) -> None:
        offered = {each.address: each for tool in tools for each in _offered(tool)}
        self._uses = Counter(address.name for address in offered)
        self.by_name = {self.name_of(address): each for address, each in offered.items()}
        self.functions = [each.function | {"name": name} for name, each in self.by_name.items()]

    def name_of(self, address: Address) -> str:
        is_ambiguous = address.namespace and self._uses[address.name] > 1
        return f"{address.namespace}__{address.name}" if is_ambiguous else address.name

    def names_in(self, tools: Sequence[Json]) -> list[str]:
        return [self.name_of(each.address) for tool in tools for each in _offered(tool)]

    def called(self, name: str) -> Offered:
        return self.by_name.get(name, Offered(Address(None, name)))


def is_offline_search(tool: Json) -> bool:
    """It looks only in the server's own copy of the web. Codex CLI offers it by default."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def input_of(name: str, arguments: str) -> str:
    """The text that a call gives a custom tool."""
    match json.loads(arguments):
        case {"input": str(text)}:
            return text
    raise AnswerError(f"the model's call to {name!r} has no text as its input")


def _offered(tool: Any) -> Iterator[Offered]:
    match tool:
        case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
            if len(namespace) > _MOST_NAMESPACE_CHARACTERS:
                expected = f"at most {_MOST_NAMESPACE_CHARACTERS} characters"
                raise checks.refusal("a namespace's name", expected, namespace)
            # Templates have no place for a namespace's description, so its first tool carries it.
            heading = [
                f"First of the {len(members)} tools of {namespace}.",
                tool.get("description"),
            ]
            for index, (address, kind, function, format) in enumerate(map(_one, members)):
                function = function if index else _described(function, *heading)
                yield Offered(Address(namespace, address.name), kind, function, format)
        case {"type": "tool_search", "execution": "client"}:
            fields = {key: tool.get(key) for key in ("description", "parameters")}
            yield Offered(Address(None, SEARCH), "tool_search", {"type": "function"} | fields)
        case {"type": "tool_search"}:  # deferred tools are all offered, which leaves none to find
            pass
        case _ if not (isinstance(tool, dict) and is_offline_search(tool)):
            yield _one(tool)


def _one(tool: Any) -> Offered:
    match tool:
        case {"type": "function", "name": str(name)} | {"function": {"name": str(name)}}:
            return Offered(Address(None, name), "function", dict(tool))
        case {"type": "custom", "name": str(name)}:
            return _custom(name, tool.get("description"), tool.get("format"))
        case {"type": "web_search"}:
            raise ForetellError(
                "this server cannot search the web, so leave out the tool web_search "
                '(in Codex CLI, set web_search = "disabled")'
            )
        case {"type": kind} if kind not in ("function", "custom", "namespace"):
            raise checks.refusal("a tool's type", '"function", "custom" or "namespace"', kind)
    raise checks.refusal("a tool", "a function with a name, or a namespace of them", tool)


def _custom(name: str, description: object, given: object) -> Offered:
    """It takes free text, and templates know only functions. So the text is the one argument."""
    function = {"type": "function", "description": description, "parameters": _INPUT}
    function = _described(function, "Give the whole text as the argument `input`.")
    match given:
        case None | {"type": "text"}:
            return Offered(Address(None, name), "custom", function)
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
            function = _described(function, f"It must follow this {syntax} grammar:", text)
            kind = "grammar" if syntax == "lark" else "regex"
            return Offered(Address(None, name), "custom", function, {"type": kind, kind: text})
    raise checks.refusal("a custom tool's format", "text, or a lark or regex grammar", given)


def _described(function: Json, *more: object) -> Json:
    texts = (function.get("description"), *more)
    return function | {"description": "\n".join(str(text) for text in texts if text)}
