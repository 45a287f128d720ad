"""A reply's text into reasoning, content and calls, as it arrives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from foretell.chat.formats import CallFormat
from foretell.chat.scanner import Reading, Scanner, loosely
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
    ignored: Sequence[str] = ()  # tags that only wrap the content


class ReplyParser:
    """Reasoning counts only at the start, and calls only after it. White space beside either is
    dropped. A call that is cut off or malformed keeps its arguments so far, which are not JSON."""

    def __init__(self, expected: Expectation) -> None:
        self.offer = expected.offer
        self.may_reason = expected.think is not None  # nothing but white space has come yet
        self.reasoning = expected.opened
        self.complete = False  # it has made the one call that it may
        self.is_certain = False
        self._expected = expected
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._space = ""  # held back
        self._trimming = False  # white space is dropped until something else comes
        self._called = False
        self._reader = self._read()

    def push(self, text: str, *, last: bool) -> list[Part]:
        self.may_reason = self.may_reason and not text.strip()
        self._scanner.push(text, last=last)
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def begin_call(self, name: str) -> None:
        self._parts.append(Part("call", name))
        self._space, self._called = "", True

    def add_arguments(self, text: str) -> None:
        if text:
            self._parts.append(Part("arguments", text))

    def end_call(self) -> Reading[None]:
        self.complete = not self.offer.parallel
        while self.complete:
            yield

    def _read(self) -> Reading[None]:
        if think := self._expected.think:
            yield from self._read_reasoning(think)
        formats, ignored = self._expected.formats, self._expected.ignored
        if formats and not formats[0].trigger:
            yield from self._scanner.match(r"\s*+<\|python_tag\|>")
            yield from formats[0].read(self._scanner, self)
        tags = dict.fromkeys([*(each.trigger for each in formats if each.trigger), *ignored])
        pattern = "|".join(map(regex.escape, tags)) or _NOTHING
        while found := (yield from self._scanner.until(pattern, self._add_content)):
            self._scanner.at = found.start()
            for each in formats:
                self.is_certain = each is formats[0]
                if each.trigger and (yield from each.read(self._scanner, self)):
                    if not self.is_certain:  # it left out only the first of its own outer tags
                        yield from self._scanner.match(loosely(formats[0].closer))
                    break
            else:
                self._scanner.at = found.end()
                self._add_content("" if found[0] in ignored else found[0])
        if self._space and not self._called:
            self._parts.append(Part("content", self._space))

    def _read_reasoning(self, think: ThinkTags) -> Reading[None]:
        scanner, inline = self._scanner, self._expected.inline
        opener = yield from scanner.match(r"\s*+" + regex.escape(think.opener))
        self.reasoning = self.reasoning or bool(opener)
        if self.reasoning and inline:
            self._add_content(opener[0] if opener else "")
            closer = yield from scanner.until(regex.escape(think.closer), self._add_content)
            self._add_content(closer[0] if closer else "")
        elif self.reasoning:
            yield from scanner.match(regex.escape(think.label))
            self._trimming = True
            yield from scanner.until(
                regex.escape(think.closer), lambda text: self._add("reasoning", text)
            )
            self._space, self._trimming = "", True
        self.reasoning = False

    def _add_content(self, text: str) -> None:
        self._add("content", text)

    def _add(self, kind: PartKind, text: str) -> None:
        text = (self._space + text).lstrip() if self._trimming else self._space + text
        may_be_dropped = kind == "reasoning" or self._expected.formats
        certain = text.rstrip() if may_be_dropped else text
        self._space = text[len(certain) :]
        if certain:
            self._parts.append(Part(kind, certain))
            self._trimming = False
