"""The tools that a model is offered."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.text.schemas import resolved

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Tool:
    function: Mapping[str, Any]  # as in OpenAI's chat API, always with parameters

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def schema(self) -> Schema:
        parameters: Schema = self.function["parameters"]
        return parameters

    @staticmethod
    def read(given: Any) -> "Tool":
        """From OpenAI's tool object, the function object inside one, or a typed function."""
        if callable(given):
            given = _describe(given)
        match given:
            case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
                fields = {key: value for key, value in function.items() if value is not None}
                fields.pop("type", None)
                parameters = fields.pop("parameters", None) or {"type": "object", "properties": {}}
                if name and isinstance(parameters, Mapping):
                    first = {
                        key: fields.pop(key) for key in ("name", "description") if key in fields
                    }
                    return Tool(first | {"parameters": parameters} | fields)
        raise checks.refusal("a tool", "a function, or an object with a name and parameters", given)

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None are known for an undeclared one."""
        return _types(properties(self.schema, self.schema).get(key), self.schema)


@dataclass(frozen=True)
class Offer:
    """What one request allows."""

    tools: tuple[Tool, ...] = ()  # that the model is told of
    callable: tuple[Tool, ...] = ()  # those of them that it may call
    required: bool = False
    parallel: bool = True

    @staticmethod
    def read(tools: object, choice: Any, parallel: object) -> "Offer":
        if not isinstance(tools, list | tuple | None):
            raise checks.refusal("tools", "a list", tools)
        if not isinstance(parallel, bool | None):
            raise checks.refusal("parallel_tool_calls", "True or False", parallel)
        offered = tuple(map(Tool.read, tools or ()))
        match choice:
            case "none":
                return Offer()
            case None | "auto" | "required":
                mode, chosen = choice, offered
            case {"type": "allowed_tools"} as allowed:
                allowed = allowed.get("allowed_tools", allowed)
                with explained("tool_choice has no list of allowed tools"):
                    mode, chosen = allowed.get("mode"), _named(offered, allowed["tools"])
            case {"function": _} | {"name": _}:
                mode, chosen = "required", _named(offered, [choice])
            case _:
                raise checks.refusal("tool_choice", '"auto", "none", "required" or a tool', choice)
        required = mode == "required"
        if required and not chosen:
            raise ForetellError("tool_choice asks for a tool that is not in tools")
        # A model that is forced to call has no wish to stop calling, so that needs asking for.
        return Offer(offered, chosen, required, not required if parallel is None else parallel)


def properties(schema: object, root: Schema) -> Mapping[str, Any]:
    found = resolved(schema, root).get("properties")
    return found if isinstance(found, Mapping) else {}


def alternatives(schema: Schema) -> Sequence[Any]:
    found = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return found if isinstance(found, list) else ()


def type_of(value: object) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def _types(given: object, root: Schema, depth: int = 2) -> set[str]:
    schema = resolved(given, root)
    declared, values = schema.get("type"), schema.get("enum")
    types = {str(each) for each in (declared if isinstance(declared, list) else [declared]) if each}
    if not types and isinstance(values, list):
        types = set(map(type_of, values))
    for each in alternatives(schema) if depth else ():
        types |= _types(each, root, depth - 1)
    return types | {"null"} if schema.get("nullable") else types


def _named(tools: Sequence[Tool], wanted: Sequence[object]) -> tuple[Tool, ...]:
    names = {Tool.read(each).name for each in wanted}
    return tuple(tool for tool in tools if tool.name in names)


def _describe(function: Any) -> Mapping[str, Any]:
    """Its signature gives the schema, and its docstring the descriptions."""
    from pydantic import TypeAdapter
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    with explained(f"cannot describe {getattr(function, '__name__', function)} as a tool"):
        description, documented, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
        schema = TypeAdapter(function).json_schema()
        for name, each in schema["properties"].items():
            each.pop("title", None)
            if documented and name in documented:
                each["description"] = documented[name]
        return {"name": function.__name__, "description": description or "", "parameters": schema}
