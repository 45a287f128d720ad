"""A reply's text into reasoning, content and calls, as it arrives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import regex

from foretell.chat.formats import CallFormat
from foretell.chat.scanner import END, Match, Reading, Scanner, Sink, loosely
from foretell.chat.tools import Offer
from foretell.core.results import Part, PartKind

_NOTHING = "(?!)"


class ThinkTags(NamedTuple):
    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""  # that follows the opener


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold."""

    think: ThinkTags | None = None  # None if it cannot reason
    opened: bool = False  # the prompt ends inside the reasoning
    inline: bool = False  # the reasoning stays in the content, tags and all
    formats: Sequence[CallFormat] = ()
    offer: Offer = Offer()  # noqa: RUF009 (it is frozen)
    wrapper: tuple[str, str] | None = None  # tags around the answer, which are dropped


class ReplyParser:
    """A Parser. Reasoning counts only at the start, and calls only after it. White space beside
    either is dropped. A call that is cut off keeps its arguments so far, which are not JSON."""

    def __init__(self, expected: Expectation, stops: Sequence[str] = ()) -> None:
        self.offer = expected.offer
        self.may_reason = expected.think is not None  # nothing but white space has come yet
        self.reasoning = expected.opened
        self.complete = False
        self.stopped: str | None = None
        self.held = 0
        self.fault: str | None = None
        self.is_certain = False
        self._expected = expected
        self._stops = stops
        self._scanner = Scanner()
        self._undecided: int | None = None  # where a call may be beginning
        self._parts: list[Part] = []
        self._answer: list[str] = []
        self._call: list[str] = []  # the name and arguments of one that is not yet whole
        self._space = ""  # held back
        self._trimming = False  # white space is dropped until something else comes
        self._called = False
        self._reader = self._read()

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def push(self, text: str, *, last: bool) -> list[Part]:
        self.may_reason = self.may_reason and not text.strip()
        self._scanner.push(text, last=last)
        next(self._reader, None)
        left = self._scanner.forget(
            self._scanner.at if self._undecided is None else self._undecided
        )
        self.held = left if self.stopped or (self._stops and not self.complete and not last) else 0
        parts, self._parts = self._parts, []
        return parts

    def begin_call(self, name: str) -> None:
        self._parts.append(Part("call", name))
        self._space, self._called, self._call, self._undecided = "", True, [name], None

    def add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(Part("arguments", text))
            self._call.append(text)

    def end_call(self) -> Reading[None]:
        (name, *arguments), self._call = self._call, []
        self.fault = self.offer.fault_in(name, "".join(arguments))
        self.complete = not self.offer.parallel
        self._undecided = self._scanner.at
        while self.complete or self.fault:
            yield

    def break_off(self) -> Reading[None]:
        call = f"call to {self._call[0]!r}" if self._call else "tool call"
        self.fault = f"the model's {call} breaks off or is malformed"
        while True:
            yield

    def _read(self) -> Reading[None]:
        scanner, formats, wrapper = self._scanner, self._expected.formats, self._expected.wrapper
        if think := self._expected.think:
            yield from self._read_reasoning(think)
        if wrapper:
            yield from scanner.match(r"\s*+" + regex.escape(wrapper[0]))
        if formats and not formats[0].trigger:
            yield from scanner.match(r"\s*+<\|python_tag\|>")
            yield from self._read_calls(formats[0])
        tags = _any_of(dict.fromkeys(each.trigger for each in formats if each.trigger))
        closer = rf"{regex.escape(wrapper[1])}(?=\s*+(?:{END}|{tags}))" if wrapper else _NOTHING
        while found := (yield from self._read_content(f"(?P<trigger>{tags})|{closer}")):
            if found.lastgroup == "trigger":
                scanner.at -= len(found[0])
                yield from self._read_after(found[0])
        self._release_space()

    def _read_content(self, pattern: str) -> "Reading[Match | None]":
        """Passes on the answer up to the pattern. None at the end, or at a stop string."""
        stops = [f"(?P<stop>{_any_of(sorted(self._stops))})"] if self._stops else []
        found = yield from self._scanner.until(pattern, self._add_content, *stops)
        if not found or found.lastgroup != "stop":
            return found
        self._scanner.at -= len(found[0])
        self.stopped = found[0]
        return None

    def _release_space(self) -> None:
        if self._space and not self._called:
            self._answer.append(self._space)
            self._parts.append(Part("content", self._space))

    def _read_after(self, trigger: str) -> Reading[None]:
        """Calls, a broken call, or the tag as a word in the answer."""
        scanner, formats = self._scanner, self._expected.formats
        for each in formats:
            self.is_certain = each is formats[0]
            if each.trigger and (yield from self._read_calls(each)):
                if not self.is_certain:  # it left out only the first of its own outer tags
                    yield from scanner.match(loosely(formats[0].closer))
                return
        names = _any_of(tool.name for tool in self.offer.tools)
        begun = rf"\s*+(?:[{{\[]|<(?!/)|[\w-]*+{END}|(?:{names})[^\w ])"
        if trigger == formats[0].trigger and (
            yield from scanner.match(regex.escape(trigger) + begun)
        ):
            yield from self.break_off()
        scanner.at += len(trigger)
        self._add_content(trigger)

    def _read_calls(self, format: CallFormat) -> Reading[bool]:
        self._undecided = self._scanner.at
        begun = yield from format.read(self._scanner, self)
        self._undecided = None
        return begun

    def _read_reasoning(self, think: ThinkTags) -> Reading[None]:
        scanner, closer = self._scanner, regex.escape(think.closer)
        opener = yield from scanner.match(r"\s*+" + regex.escape(think.opener))
        self.reasoning = self.reasoning or bool(opener)
        if not self.reasoning:
            return
        if self._expected.inline:
            self._add("content", opener[0] if opener else "")
            closed = yield from self._read_thought(closer, partial(self._add, "content"))
            self._add("content", closed)
        else:
            yield from scanner.match(regex.escape(think.label))
            self._trimming = True
            yield from self._read_thought(closer, partial(self._add, "reasoning"))
            self._space, self._trimming = "", True
        self.reasoning = False
        # The answer begins after this white space, which no stop string should see.
        yield from scanner.until(r"(?=\S)", partial(self._add, "content"))

    def _read_thought(self, closer: str, sink: Sink) -> Reading[str]:
        """Returns the closing tag. A model may leave it out before the calls that end its turn."""
        scanner, own = self._scanner, self._expected.formats[:1]
        trigger = _any_of(each.trigger for each in own if each.trigger and each.closer)
        call_closer = _any_of(each.closer for each in own if each.closer)
        while found := (yield from scanner.until(f"{closer}|(?P<call>{trigger})", sink)):
            if not found["call"]:
                return found[0]
            self._undecided, weighed = scanner.at - len(found[0]), []
            while found:
                weighed.append(found[0])
                found = yield from scanner.until(f"{call_closer}|(?={closer})", weighed.append)
                if found and found[0]:
                    weighed.append(found[0])
                    if (yield from scanner.match(rf"\s*+{END}")):
                        scanner.at, self._undecided = self._undecided, None
                        return ""
                found = yield from scanner.match(rf"\s*+{trigger}")
            self._undecided = None
            sink("".join(weighed))
        return ""

    def _add_content(self, text: str) -> None:
        self._answer.append(self._add("content", text))

    def _add(self, kind: PartKind, text: str) -> str:
        """Returns what it passed on."""
        text = (self._space + text).lstrip() if self._trimming else self._space + text
        may_be_dropped = kind == "reasoning" or self._expected.formats
        certain = text.rstrip() if may_be_dropped else text
        self._space = text[len(certain) :]
        if certain:
            self._parts.append(Part(kind, certain))
            self._trimming = False
        return certain


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(regex.escape, texts)) or _NOTHING


PLAIN_TEXT = partial(ReplyParser, Expectation())  # of which it seeks only the stop strings
