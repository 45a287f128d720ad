"""Functions into commands.

A parameter whose type declares settings gets a flag for each. One that is any other dataclass is a
group of flags under one heading.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Annotated, Any, cast, get_origin, is_typeddict

import typer
from typer.core import TyperCommand

from foretell.core.errors import explained
from foretell.settings.declaration import Place, Setting, declared

# These come first in a command's help, whichever group they belong to.
_EVERYDAY = (
    *("model", "output", "prompts", "file", "format", "column", "template", "system", "max_tokens"),
    *("temperature", "think", "schema", "draft", "as_json", "host", "port", "api_key", "minutes"),
    "help",
)
_FIRST, _OWN = "Everyday options", "More options"
_SHORT = {"model": ["--model", "-m"]}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_group(kind: Any) -> bool:
    return is_dataclass(kind) or is_typeddict(kind)


def _flag(name: str, setting: Setting, *, has_default: bool) -> Parameter:
    first, names = setting.types[0], _SHORT.get(name, [])
    kind = {Sequence: list[str], Mapping: str}.get(get_origin(first), first)
    if kind is bool and NoneType not in setting.types:
        names = [flag_of(name)]  # it is off unless given, so it needs no --no- form
    *others, last = setting.choices or [""]
    help = f"{setting.help} {', '.join(others)} or {last}." if last else setting.help
    annotation = Annotated[kind | None, typer.Option(*names, help=help)]  # type: ignore[valid-type]
    default = setting.default if has_default else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flags(owner: Any, heading: str = _OWN) -> Iterator[tuple[Parameter, str]]:
    """Each with its heading. A request's settings have no default here, since the model's own come
    before those."""
    heading = getattr(owner, "heading", heading)
    if settings := declared(owner, Place.FLAG):
        for name, setting in settings.items():
            yield _flag(name, setting, has_default=is_dataclass(owner)), heading
        return
    for each in signature(owner).parameters.values():
        if _is_group(each.annotation):
            yield from _flags(each.annotation, heading)
        else:
            yield each.replace(kind=Parameter.KEYWORD_ONLY), heading


def _call(owner: Any, values: Mapping[str, Any]) -> Any:
    """Makes a group, or runs a command, with the values of its flags."""
    if settings := declared(owner, Place.FLAG):
        given = {name: values[name] for name in settings if values[name] is not None}
        for name in given:
            if get_origin(settings[name].types[0]) is Mapping:
                with explained(f"{flag_of(name)} takes a JSON object"):
                    given[name] = json.loads(given[name])
        return owner(**given)
    kinds = {name: each.annotation for name, each in signature(owner).parameters.items()}
    return owner(**{k: _call(v, values) if _is_group(v) else values[k] for k, v in kinds.items()})


def add_command(app: typer.Typer, command: Callable[..., None]) -> None:
    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        _call(command, values)

    flat = list(_flags(command))
    gathered.__annotations__ = {each.name: each.annotation for each, _ in flat}
    cast(Any, gathered).__signature__ = Signature([each for each, _ in flat])
    headings = {each.name: heading for each, heading in flat} | dict.fromkeys(_EVERYDAY, _FIRST)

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
