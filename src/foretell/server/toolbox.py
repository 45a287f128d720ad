"""The tools of a Responses request, as the flat list of functions that a model is offered."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.server.encoding import Json

_MOST_NAMESPACE_CHARACTERS = 256  # it may be repeated for each of its functions


class Address(NamedTuple):
    """A function as the client knows it."""

    namespace: str | None
    name: str


class Toolbox:
    """The model knows a function by its own name, with its namespace if another has that too."""

    def __init__(self, tools: Sequence[Json]) -> None:
        offered = [each for tool in tools for each in _functions(tool)]
        self._uses = Counter(address.name for address, _ in offered)
        self._addresses = {self.name_of(address): address for address, _ in offered}
        self.functions = [tool | {"name": self.name_of(address)} for address, tool in offered]

    def name_of(self, address: Address) -> str:
        is_ambiguous = address.namespace and self._uses[address.name] > 1
        return f"{address.namespace}__{address.name}" if is_ambiguous else address.name

    def address_of(self, name: str) -> Address:
        return self._addresses.get(name, Address(None, name))


def is_offline_search(tool: Json) -> bool:
    """It looks only in the server's own copy of the web. Codex CLI offers it by default."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _functions(tool: Json) -> Iterator[tuple[Address, Json]]:
    match tool:
        case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
            if len(namespace) > _MOST_NAMESPACE_CHARACTERS:
                expected = f"at most {_MOST_NAMESPACE_CHARACTERS} characters"
                raise checks.refusal("a namespace's name", expected, namespace)
            for index, member in enumerate(members):
                address = Address(namespace, _name(member))
                yield address, member if index else _introducing(member, tool)
        case _ if not is_offline_search(tool):
            yield Address(None, _name(tool)), tool


def _name(tool: object) -> str:
    match tool:
        case {"type": "function", "name": str(name)}:
            return name
        case {"type": "function", "function": {"name": str(name)}}:  # as on the chat route
            return name
        case {"type": "web_search"}:
            raise ForetellError(
                "this server cannot search the web, so leave out the tool web_search "
                '(in Codex CLI, set web_search = "disabled")'
            )
        case {"type": kind} if kind not in ("function", "namespace"):
            raise checks.refusal("a tool's type", '"function" or "namespace"', kind)
    raise checks.refusal("a tool", "a function with a name, or a namespace of them", tool)


def _introducing(first: Json, namespace: Json) -> Json:
    """Templates have no place for a namespace's description, so its first function carries it."""
    heading = f"First of the {len(namespace['tools'])} tools of {namespace['name']}."
    texts = (first.get("description"), heading, namespace.get("description"))
    return first | {"description": "\n".join(str(text) for text in texts if text)}
