"""A JSON schema's references and its size."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar
from urllib.parse import unquote

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7, DRAFT202012

MOST_CHARACTERS = 65_536  # of a schema, a regular expression or a grammar
MOST_DEPTH = 600  # objects and arrays on one path
_MOST_OBJECTS = 5000  # checking one against the meta-schema takes a third of a millisecond
_MOST_NAMED = 256  # parts with an id or an anchor; every reference is tried against each
_NAMES = ("$id", "id", "$anchor", "$dynamicAnchor")

Schema = Mapping[str, Any]
_Node = TypeVar("_Node", bound=Hashable)


def bounded(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it is longer than {MOST_CHARACTERS} characters")
    return text


def type_of(value: object) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema and all that it holds or refers to. Raises ValueError for a reference that leads
    out of it: nothing is ever fetched."""
    specification = DRAFT7 if "draft-0" in str(root.get("$schema")) else DRAFT202012
    resource = specification.create_resource(root)
    waiting = [(root, Registry().resolver_with_root(resource))]
    seen = set()
    while waiting:
        schema, resolver = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for key in schema.keys() & {"$ref", "$dynamicRef"}:
            try:
                target = resolver.lookup(schema[key])
            except Unresolvable:
                raise ValueError(f"{schema[key]!r} is not in it, and nothing is fetched") from None
            waiting.append((target.contents, target.resolver))
        for each in (*DRAFT202012.subresources_of(schema), *DRAFT7.subresources_of(schema)):
            if isinstance(each, dict):
                waiting.append((each, resolver.in_subresource(specification.create_resource(each))))


def resolved(schema: object, root: Schema) -> Schema:
    """What a JSON pointer such as "#/$defs/City" names. It is empty for any other reference."""
    if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
        is_pointer = reference == "#" or reference.startswith("#/")
        schema = next(_targets(reference, [root]), None) if is_pointer else None
    return schema if isinstance(schema, Mapping) else {}


def check_depth(schema: dict[str, Any]) -> None:
    """For what `json.loads` gave. Raises ValueError if any path might be too long.

    The grammar compiler recurses along it in native code, where running out of stack is fatal.
    """
    nodes = [schema]
    for node in nodes:  # which grows as it goes
        nodes += _children(node)
    objects = [node for node in nodes if isinstance(node, dict)]
    if len(objects) > _MOST_OBJECTS:
        raise ValueError(f"it has more than {_MOST_OBJECTS} objects")
    named = [node for node in objects if any(isinstance(node.get(key), str) for key in _NAMES)]
    if len(named) > _MOST_NAMED:
        raise ValueError(f"it has more than {_MOST_NAMED} ids and anchors")
    below = {id(node): set(map(id, _children(node))) for node in nodes}
    for node in objects:
        if isinstance(reference := node.get("$ref"), str):
            targets = map(id, _targets(reference, [schema, *named]))
            below[id(node)].update(target for target in targets if target in below)
    if longest_path(below) > MOST_DEPTH:
        raise ValueError(f"its references may nest more than {MOST_DEPTH} levels deep")


def longest_path(below: Mapping[_Node, Collection[_Node]]) -> int:
    """At most how many nodes a path passes without repeating one."""
    sorter, depth, left = TopologicalSorter(below), 0, len(below)
    with suppress(CycleError):  # it still gives the nodes that lead to no cycle
        sorter.prepare()
    while level := sorter.get_ready():
        sorter.done(*level)
        depth, left = depth + 1, left - len(level)
    return depth + left  # one path might pass through all that are left


def _children(node: Any) -> list[Any]:
    values = node.values() if isinstance(node, dict) else node
    return [value for value in values if isinstance(value, dict | list)]


def _at(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key]
    return node


def _targets(reference: str, roots: list[Any]) -> Iterator[Any]:
    """All that a reference could point to, under any draft's rules for ids and anchors."""
    fragment = unquote(reference.partition("#")[2])
    for root in roots:
        with suppress(LookupError, TypeError, ValueError):
            yield _at(root, fragment) if fragment.startswith("/") else root
