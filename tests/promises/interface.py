"""Prints the installed version's public interface. Each release adds its own to `released/`."""

import dataclasses
import inspect
import json
import sys
from typing import get_type_hints

import typer.main

import foretell
from foretell.cli import app


def parameters(name, function):
    """A positional one is pinned to its place, and a default to its value."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{where}{default})"


def python_names():
    for name in foretell.__all__:
        yield name
        value = getattr(foretell, name)
        if name in ("load", "DraftModel", "Lookup"):
            yield from parameters(name, value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for member, inner in vars(value).items():
            if not member.startswith("_") or member in ("__enter__", "_repr_html_"):
                yield f"{name}.{member}"
                yield from (
                    parameters(f"{name}.{member}", inner) if inspect.isfunction(inner) else ()
                )
    (options,) = get_type_hints(foretell.LLM.generate)["options"].__args__
    yield from (f"option {name}" for name in options.__annotations__)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            for flag in (*each.opts, *each.secondary_opts):
                yield f"foretell {name} {flag}{' (required)' * each.required} = {each.default!r}"


def routes(folder):
    from foretell.server.app import create_app
    from foretell.server.settings import Settings

    with foretell.load(folder, draft=None) as llm:
        for route in create_app(llm._runtime, Settings("model")).routes:
            yield from (f"{method} {route.path}" for method in route.methods)


def interface(folder):
    return sorted({*python_names(), *flags(), *routes(folder)})


if __name__ == "__main__":
    print(json.dumps(interface(sys.argv[1]), indent=0))
