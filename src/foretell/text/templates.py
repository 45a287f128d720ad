"""Chat templates, run in the environment that their authors expect, which is transformers'."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from foretell.core.errors import explained
from foretell.text.limits import compile_checked, render_checked

_REASONING = ("reasoning_content", "thinking", "reasoning")
_END = "FORETELL_GOES_ON_HERE"  # after the text of a message that is to be continued


def read_template(file: str | os.PathLike[str]) -> str:
    with explained(f"cannot use {file} as a chat template"):
        source = Path(file).expanduser().read_text("utf-8-sig")
        if "messages" not in source:
            raise ValueError("it never reads `messages`")
        _compiled(source)
    return source


def render(
    templates: str | Mapping[str, str],
    name: str,
    messages: Sequence[Mapping[str, Any]],
    given: Mapping[str, Any],
) -> str:
    """`templates` is the model's one, or several by name. `given` are the template's variables."""
    variables = _plain({"tools": None, "documents": None, **given, "messages": messages})
    template = _compiled(_chosen(templates, variables.pop("chat_template", None), variables))
    variables["messages"] = turns = list(map(_with_both_names, variables["messages"]))
    continued = variables.pop("continue_final_message", False)
    variables.setdefault("add_generation_prompt", not continued)
    if not continued:
        return render_checked(template, name, variables)
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    begun = _mark_end(turns[-1], "content" if continued is True else continued)
    text, found, rest = render_checked(template, name, variables).rpartition(_END)
    if not found or begun.strip() not in text:
        raise ValueError("it leaves out the message that is to be continued")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trimmed it


def _chosen(templates: str | Mapping[str, str], asked: str | None, variables: Any) -> str:
    named = {"default": templates} if isinstance(templates, str) else templates
    if asked:
        return named.get(asked, asked)
    if variables["tools"] is not None and "tool_use" in named:
        return named["tool_use"]
    if "default" not in named:
        raise ValueError(f"chat_template must name one of {', '.join(sorted(named))}")
    return named["default"]


def _plain(value: Any) -> Any:
    """A copy with JSON's types alone, since a template could call any other object's methods."""

    def converted(other: Any) -> Any:
        from pydantic_core import to_jsonable_python

        if isinstance(other, Mapping):
            return dict(other)
        return to_jsonable_python(other, fallback=lambda each: f"<{type(each).__name__}>")

    return json.loads(json.dumps(value, default=converted))


def _with_both_names(message: dict[str, Any]) -> dict[str, Any]:
    """Templates know a message's reasoning by different names, and trip over null fields."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in filter(message.__contains__, _REASONING):
        return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _mark_end(message: dict[str, Any], field: str) -> str:
    """Returns the text that is to be continued."""
    holder, keys = message, _REASONING if field in _REASONING else (field,)
    if isinstance(parts := message.get(field), list):
        holder, field = next((part for part in parts[::-1] if "text" in part), {}), "text"
        keys = (field,)
    if not isinstance(begun := holder.get(field), str):
        raise ValueError("the last message has no text to continue")
    holder.update({key: f"{begun}{_END} " for key in keys if holder.get(key) == begun})
    return begun


@lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    own = {"raise_exception": _refuse, "strftime_now": _now}
    environment.globals.update(own, dict=_Dict(), namespace=_Namespace)
    return compile_checked(environment, source)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own would escape HTML."""
    separators, sort_keys = layout.get("separators"), layout.get("sort_keys", False)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return time.strftime(format)


class _Generation(Extension):
    """`{% generation %}` marks what a trainer should score, and writes its body as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Dict:
    """The class itself would give a template the methods that change a dictionary."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)


class _Namespace(Namespace):
    """Python and Jinja give meanings of their own to names that begin with an underscore."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)
