"""A JSON schema's references."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

MOST_DEPTH = 600  # objects and arrays on one path
_MOST_NAMED = 256  # parts with an id or an anchor; every reference is tried against each
_NAMES = ("$id", "id", "$anchor", "$dynamicAnchor")


def _children(node: Any) -> list[Any]:
    values = node.values() if isinstance(node, dict) else node
    return [value for value in values if isinstance(value, dict | list)]


def _at(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key]
    return node


def resolved(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a plain reference points to. It is empty if that is nothing, or no object."""
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#"):
        schema = next(_targets(schema["$ref"], [root]), None)
    return schema if isinstance(schema, Mapping) else {}


def _targets(reference: str, roots: list[Any]) -> Iterator[Any]:
    """All that a reference could point to, under any draft's rules for ids and anchors."""
    fragment = unquote(reference.partition("#")[2])
    for root in roots:
        with suppress(LookupError, TypeError, ValueError):
            yield _at(root, fragment) if fragment.startswith("/") else root


def check_depth(schema: dict[str, Any]) -> None:
    """For what `json.loads` gave. Raises ValueError if any path might be too long.

    The grammar compiler recurses along it in native code, where running out of stack is fatal.
    """
    nodes = [schema]
    for node in nodes:  # which grows as it goes
        nodes += _children(node)
    objects = [node for node in nodes if isinstance(node, dict)]
    named = [node for node in objects if any(isinstance(node.get(key), str) for key in _NAMES)]
    if len(named) > _MOST_NAMED:
        raise ValueError(f"it has more than {_MOST_NAMED} ids and anchors")
    below = {id(node): set(map(id, _children(node))) for node in nodes}
    for node in objects:
        if isinstance(reference := node.get("$ref"), str):
            targets = map(id, _targets(reference, [schema, *named]))
            below[id(node)].update(target for target in targets if target in below)

    sorter, depth, left = TopologicalSorter(below), 0, len(below)
    with suppress(CycleError):  # it still gives the nodes that lead to no cycle
        sorter.prepare()
    while level := sorter.get_ready():
        sorter.done(*level)
        depth, left = depth + 1, left - len(level)
    if depth + left > MOST_DEPTH:  # one path might pass through all that are left
        raise ValueError(f"its references may nest more than {MOST_DEPTH} levels deep")
