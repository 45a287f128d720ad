"""The ways in which models write tool calls.

A new format is a line in FORMATS. A template gets the one that parses the calls it renders.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from string import Template
from typing import Any, Protocol

import regex

from foretell.chat import literals
from foretell.chat.arguments import Ending, Gemma, Json, Python, Syntax, Tagged
from foretell.chat.scanner import END, Malformed, Reading, Scanner, loosely
from foretell.chat.tools import Offer, Tool
from foretell.text.lark import Lark, literal

_SEPARATOR = r"\s*+[,;]?"


class Calls(Protocol):
    """Where a format puts what it reads."""

    offer: Offer
    is_certain: bool  # the model's own tag has said that this is a call, whatever its name

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> Reading[None]: ...

    def break_off(self) -> Reading[None]: ...


@dataclass(frozen=True)
class CallFormat:
    call: str  # with $name and $arguments, and perhaps an $id that the model makes up
    arguments: Syntax = field(default_factory=Json)
    section: tuple[str, str] = ("", "")  # around all the calls of a turn
    separator: str = "\n"
    hint: str | None = None  # a pattern in the prompt, for a template that renders no calls

    @property
    def trigger(self) -> str:
        """The tag with which calls begin. It is empty for bare JSON."""
        found = regex.match(r"<[^\s>$]*>?|\[\w+\]", self.section[0] or self.call)
        return found[0] if found else ""

    @property
    def closer(self) -> str:
        """The tag with which they end, if any."""
        found = regex.search(r"<[^\s<]+>$", self.section[1] or self.call)
        return found[0] if found else ""

    @property
    def spelling(self) -> str:
        """A sample call, which contains every tag of the format."""
        return self.write([("name", {"key": "value"})])

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            Template(self.call).substitute(name=name, arguments=self.arguments.write(given), id=n)
            for n, (name, given) in enumerate(calls)
        )
        return self.section[0] + self.separator.join(written) + self.section[1]

    def read(self, scanner: Scanner, out: Calls) -> Reading[bool]:
        """Whether any call began here. If none did, the scanner has not moved."""
        start, begun = scanner.at, False
        if (yield from scanner.match(loosely(self.section[0]))):
            with suppress(Malformed):
                while True:
                    start = scanner.at if begun else start
                    arguments = yield from self._read_head(scanner, out)
                    begun = True
                    try:
                        yield from arguments
                    except Malformed:
                        yield from out.break_off()
                    yield from out.end_call()
        scanner.at = start
        is_open = begun and not (yield from scanner.match(loosely(self.section[1])))
        if is_open and (yield from scanner.match(r"(?=\s*+(?:[,;{]|<(?!/)))")):  # another call
            yield from out.break_off()
        return begun

    def rule(self, lark: Lark, offer: Offer, *, triggered: bool) -> str:
        """With `triggered`, it starts after the trigger."""
        head, _, tail = self.call.partition("$arguments")
        bodies = {tool.name: self.arguments.rule(lark, tool) for tool in offer.callable}

        def call(head: str) -> str:
            def opener(name: str) -> str:
                pieces = (Template(each).substitute(name=name) for each in head.split("$id"))
                return " /[a-zA-Z0-9]{1,9}/ ".join(map(literal, pieces))

            choices = " | ".join(f"{opener(name)} {body}" for name, body in bodies.items())
            return lark.rule(f"({choices}) {literal(tail)}")

        cut = len(self.trigger) * triggered
        opener, closer = self.section
        first = f"{literal(opener[cut:])} {call(head if opener else head[cut:])}"
        others = f"({literal(self.separator)} {call(head)})*" if offer.parallel else ""
        return lark.rule(f"{first} {others} {literal(closer)}")

    @cached_property
    def _ending(self) -> Ending:
        head, _, tail = self.call.partition("$arguments")
        first, last = loosely("".join(tail.split()[:1])), tail + self.section[1]
        is_one_tag = len(last.split()) == 1  # which a value may well hold
        whole = regex.escape(last) + rf"\s*+{END}" * is_one_tag
        again = f"{regex.escape(tail + self.separator)}{loosely(head)}"
        return Ending(first, f"{whole}|{again}{self.arguments.start(Ending(first, ''))}")

    def _read_head(self, scanner: Scanner, out: Calls) -> Reading[Reading[None]]:
        """Begins the call, and returns what reads the rest of it."""
        head, _, tail = self.call.partition("$arguments")
        pattern = f"{_SEPARATOR}{loosely(head)}(?={self.arguments.start(self._ending)})"
        name = (yield from scanner.expect(pattern))["name"]
        if not out.is_certain and not _tool(out, name):
            raise Malformed
        out.begin_call(name)

        def rest() -> Reading[None]:
            yield from self.arguments.read(
                scanner, out.add_arguments, _tool(out, name), self._ending
            )
            for tag in tail.split():
                yield from scanner.match(loosely(tag))

        return rest()


class JsonObject(CallFormat):
    """The name and the arguments are members of one object, in either order."""

    def _read_head(self, scanner: Scanner, out: Calls) -> Reading[Reading[None]]:
        opener, closer = self.call.partition("{")[0], self.call.rpartition("}")[2]
        yield from scanner.expect(_SEPARATOR + loosely(opener + "{"))
        members: dict[str, Any] = {}
        streams = False
        while not streams and not (yield from scanner.match(r"\s*+\}")):
            yield from scanner.match(r"\s*+,")
            key = yield from literals.read_key(scanner)
            key = {"tool_name": "name", "parameters": "arguments"}.get(key, key)
            if key == "arguments" and "name" in members:
                streams = bool((yield from scanner.match(r"(?=\s*+\{)")))
            members[key] = None if streams else (yield from literals.read_whole(scanner))
            if not out.is_certain and not _may_be_call(members, out):
                raise Malformed
        name = members.get("name")
        arguments: Any = members.get("arguments") or {}
        with suppress(ValueError, TypeError, RecursionError):  # they may be encoded twice
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not (out.is_certain or "arguments" in members):
            raise Malformed
        out.begin_call(name)

        def rest() -> Reading[None]:
            if streams:
                yield from literals.read_value(scanner, out.add_arguments)
                while (yield from scanner.match(r"\s*+,")):
                    yield from literals.read_key(scanner)
                    yield from literals.read_whole(scanner)
                yield from scanner.match(r"\s*+\}")
            else:
                out.add_arguments(literals.as_json(arguments))
            yield from scanner.match(loosely(closer))

        return rest()


def _tool(out: Calls, name: object) -> Tool | None:
    return next((tool for tool in out.offer.tools if tool.name == name), None)


def _may_be_call(members: Mapping[str, Any], out: Calls) -> bool:
    known = "name" not in members or _tool(out, members["name"]) is not None
    return known and members.keys() <= {"name", "arguments", "type"}


_OBJECT = '{"name": "$name", "arguments": $arguments}'


def _listed(opener: str, closer: str, hint: str | None = None) -> CallFormat:
    return JsonObject(_OBJECT, section=(opener + "[", "]" + closer), separator=", ", hint=hint)


def _deepseek(call: str) -> CallFormat:
    def tag(words: str) -> str:
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    call = tag("tool call begin") + call.replace("|", tag("tool sep")) + tag("tool call end")
    return CallFormat(call, section=(tag("tool calls begin"), tag("tool calls end")), separator="")


def _dsml(section: str) -> CallFormat:
    mark = "\uff5cDSML\uff5c"
    return CallFormat(
        f'<{mark}invoke name="$name">\n$arguments</{mark}invoke>',
        Tagged(f'<{mark}parameter name="$key" string="$string">', f"</{mark}parameter>\n"),
        (f"<{mark}{section}>\n", f"\n</{mark}{section}>"),
    )


_FUNCTION = "<function=$name>\n$arguments</function>"
_PARAMETER = Tagged("<parameter=$key>\n", "\n</parameter>\n")

HERMES = JsonObject(f"<tool_call>\n{_OBJECT}\n</tool_call>", hint="<tool_call>")

FORMATS: tuple[CallFormat, ...] = (
    # Qwen3-Coder and Qwen3.5, which sometimes leave out the outer tag; Seed
    CallFormat(f"<tool_call>\n{_FUNCTION}\n</tool_call>", _PARAMETER, hint="<parameter="),
    CallFormat(_FUNCTION, _PARAMETER),
    CallFormat(
        f"<seed:tool_call>\n{_FUNCTION}\n</seed:tool_call>",
        Tagged("<parameter=$key>", "</parameter>\n"),
    ),
    # Hermes, Qwen, SmolLM3 and Granite 4; Granite 3; Llama 3
    HERMES,
    _listed("<|tool_call|>", "", hint=r"<\|tool_call\|>"),
    JsonObject(
        '{"name": "$name", "parameters": $arguments}',
        separator="; ",
        hint=r'\{"name": [^"]+"parameters":',
    ),
    # Mistral's three
    _listed("[TOOL_CALLS]", ""),
    CallFormat("[TOOL_CALLS]$name[ARGS]$arguments", separator=""),
    CallFormat("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", separator=""),
    # Gemma 4; LFM2
    CallFormat("<|tool_call>call:$name$arguments<tool_call|>", Gemma(), separator=""),
    CallFormat(
        "$name$arguments",
        Python(),
        ("<|tool_call_start|>[", "]<|tool_call_end|>"),
        ", ",
        hint=r"List of tools: (<\|tool_list_start\|>)?\[",
    ),
    # GLM's two; MiniMax-M2
    CallFormat(
        "<tool_call>$name\n$arguments</tool_call>",
        Tagged("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    CallFormat(
        "<tool_call>$name$arguments</tool_call>",
        Tagged("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
        separator="",
    ),
    CallFormat(
        '<invoke name="$name">\n$arguments</invoke>',
        Tagged('<parameter name="$key">', "</parameter>\n"),
        ("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
    ),
    # DeepSeek's four; Kimi K2
    _deepseek("$name|$arguments"),
    _deepseek("function|$name\n```json\n$arguments\n```"),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    CallFormat(
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        separator="",
    ),
    # Apriel; MiniMax-M1; Nemotron Nano 2; Command; GigaChat 3.1; Functionary 3.1
    _listed("<tool_calls>", "</tool_calls>"),
    JsonObject(_OBJECT, section=("<tool_calls>\n", "\n</tool_calls>")),
    _listed("<TOOLCALL>", "</TOOLCALL>"),
    JsonObject(
        '{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
        section=("<|START_ACTION|>[", "]<|END_ACTION|>"),
        separator=", ",
    ),
    JsonObject(f"<|function_call|>{_OBJECT}", separator=""),
    CallFormat("<function=$name>$arguments</function>", separator=""),
)


def relatives(own: CallFormat) -> tuple[CallFormat, ...]:
    """The format, and then those that begin with one of its tags: models slip between them."""
    others = (each for each in FORMATS if each is not own and each.trigger)
    return (own, *(each for each in others if each.trigger in own.spelling))
