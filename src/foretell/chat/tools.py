"""The tools that a model is offered."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from foretell.core import checks
from foretell.core.errors import ForetellError, explained
from foretell.text.schemas import Schema
from foretell.text.validation import Validator
from foretell.text.variants import Variants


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
                parameters = fields.pop("parameters", None) or fields.pop("input_schema", None)
                parameters = parameters or {"type": "object", "properties": {}}
                if name and isinstance(parameters, Mapping):
                    first = {
                        key: fields.pop(key) for key in ("name", "description") if key in fields
                    }
                    return Tool(first | {"parameters": parameters} | fields)
        raise checks.refusal("a tool", "a function, or an object with a name and parameters", given)

    @cached_property
    def types(self) -> Mapping[str, set[str]]:
        """The JSON types that each declared argument may have. None are known for some."""
        variants, types = Variants(self.schema), dict[str, set[str]]()
        for alternative in variants.of(self.schema):
            for key, schema in alternative.get("properties", {}).items():
                known = (each["type"] for each in variants.of(schema) if "type" in each)
                types.setdefault(key, set()).update(known)
        return types


@dataclass(frozen=True)
class Offer:
    """What one request allows."""

    tools: tuple[Tool, ...] = ()  # that the model is told of
    callable: tuple[Tool, ...] = ()  # those of them that it may call
    required: bool = False
    parallel: bool = True
    held: Mapping[str, Validator] = field(default_factory=dict)  # to their schemas, by name

    @staticmethod
    def read(tools: object, choice: Any, parallel: object) -> "Offer":
        if not isinstance(tools, list | tuple | None):
            raise checks.refusal("tools", "a list", tools)
        if not isinstance(parallel, bool | None):
            raise checks.refusal("parallel_tool_calls", "True or False", parallel)
        offered = tuple(map(Tool.read, tools or ()))
        match choice:
            case "none":
                return Offer(offered)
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
        checks.one_of("the mode of tool_choice", mode or "auto", ("auto", "required"))
        required = mode == "required"
        if required and not chosen:
            raise ForetellError("tool_choice asks for a tool that is not in tools")
        held = {
            tool.name: Validator(tool.schema, f"the schema of the tool {tool.name!r}")
            for tool in chosen
            if required or tool.function.get("strict")
        }
        # A model that is forced to call has no wish to stop calling, so that needs asking for.
        return Offer(
            offered, chosen, required, not required if parallel is None else parallel, held
        )

    @property
    def is_narrowed(self) -> bool:
        return len(self.callable) < len(self.tools)

    def fault_in(self, name: str, arguments: str) -> str | None:
        """What is wrong with a call that the model has finished, if anything."""
        if self.is_narrowed and all(tool.name != name for tool in self.callable):
            return f"the model called {name!r}, which tool_choice does not allow"
        try:
            given = json.loads(arguments)
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            return f"the arguments of the model's call to {name!r} are not a JSON object"
        if name in self.held and (problem := self.held[name].violation(given)):
            return f"the model's call to {name!r} does not fit the tool's schema: {problem}"
        return None


def _named(tools: Sequence[Tool], wanted: Sequence[object]) -> tuple[Tool, ...]:
    names = {Tool.read(each).name for each in wanted}
    if unknown := names - {tool.name for tool in tools}:
        raise ForetellError(f"tool_choice asks for {min(unknown)!r}, which is not in tools")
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
