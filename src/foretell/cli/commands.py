"""Functions into commands. A dataclass parameter is a group of flags under one heading."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, cast

import typer
from typer.core import TyperCommand

# These come first in a command's help, whichever group they belong to.
_EVERYDAY = (
    *("model", "output", "prompts", "file", "format", "column", "template", "system", "max_tokens"),
    *("temperature", "think", "schema", "draft", "as_json", "host", "port", "api_key", "minutes"),
    "help",
)
_FIRST, _OWN = "Everyday options", "More options"


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [p for p in parameters if p.name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    gathered.__annotations__ = {p.name: p.annotation for p in flat}
    cast(Any, gathered).__signature__ = inspect.Signature(flat)

    headings = {field.name: group.heading for group in groups.values() for field in fields(group)}
    headings |= dict.fromkeys(_EVERYDAY, _FIRST)

    class Grouped(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            sections: dict[str, list[Any]] = {"Arguments": [], _FIRST: [], _OWN: []}
            for each in self.get_params(ctx):
                is_argument = each.param_type_name == "argument"
                heading = "Arguments" if is_argument else headings.get(str(each.name), _OWN)
                sections.setdefault(heading, []).append(each)
            sections[_FIRST].sort(key=lambda each: _EVERYDAY.index(each.name))
            for heading, flags in sections.items():
                if flags:
                    with formatter.section(heading):
                        formatter.write_dl([each.get_help_record(ctx) for each in flags])

    app.command(cls=Grouped)(gathered)
