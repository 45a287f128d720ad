"""Harmony, the format of gpt-oss: a reply is a run of messages, each with a header.

    <|channel|>analysis<|message|>The tool knows.<|end|><|start|>assistant
    <|channel|>commentary to=functions.tides <|constrain|>json<|message|>{"port": "Brest"}<|call|>

A message with a recipient is a call. Of the others, those in the channel `analysis` are reasoning,
those in `commentary` tell the user of a call to come, and the one in `final` is the answer.
"""

from functools import partial

import regex

from foretell.chat import literals, scanner
from foretell.chat.formats import CallFormat
from foretell.chat.parser import ReplyParser, ThinkTags
from foretell.chat.scanner import Malformed, Reading
from foretell.chat.tools import Offer
from foretell.text.lark import Lark, literal

START, END, BODY = "<|start|>assistant", "<|end|>", "<|message|>"
FINAL, _COMMENTARY = "<|channel|>final", "<|channel|>commentary"
THINK = ThinkTags(f"<|channel|>analysis{BODY}", END)
HARMONY = CallFormat(f"{START}{_COMMENTARY} to=functions.$name <|constrain|>json{BODY}$arguments")

_CLOSER = r"<\|(?:end|call|return)\|>"
_HEADER = rf"\s*+(?:{regex.escape(START)}|(?=to=|<\|channel\|>|<\|message\|>))"
_RECIPIENT = regex.compile(r"to=(?!assistant\b)(?:functions\.)?([^\s<]*)")
_CHANNEL = regex.compile(r"<\|channel\|>\s*(\w*)")


class HarmonyParser(ReplyParser):
    """Messages of one kind are joined by a blank line. If it is not expected to think, the prompt
    ends inside the answer."""

    def _read(self) -> Reading[None]:
        has_reasoned = False
        while self._expected.think and (header := (yield from self._read_header())):
            channels = _CHANNEL.findall(header)  # the model may write one too many
            if recipient := _RECIPIENT.search(header):
                yield from self._read_call(recipient[1], is_whole=header.endswith(BODY))
            elif channels[-1:] == ["analysis"]:
                self._space, has_reasoned = "\n\n" * has_reasoned, True
                yield from self._read_analysis()
            elif channels[-1:] == ["commentary"]:
                if not (yield from self._read_text()):
                    return
            else:
                break
        self.complete = yield from self._read_text()

    def _read_header(self) -> Reading[str]:
        """Empty if text comes with no header, which is then the answer."""
        pieces: list[str] = []
        if not (yield from self._scanner.match(_HEADER)):
            return ""
        found = yield from self._scanner.until(regex.escape(BODY), pieces.append)
        return "".join(pieces) + BODY * bool(found)

    def _read_analysis(self) -> Reading[None]:
        """Inline, it gets the tags that clients know, since the template would refuse its own."""
        usual, inline = ThinkTags(), self._expected.inline
        add = partial(self._add, "content" if inline else "reasoning")
        self.reasoning = True
        add(usual.opener * inline)
        closed = yield from self._scanner.until(_CLOSER, add)
        add(usual.closer * bool(inline and closed))
        self.reasoning, self._space = False, ""

    def _read_text(self) -> Reading[bool]:
        """Whether a tag closed it."""
        self._space = ""
        if self.answer and not (yield from self._scanner.match(rf"(?=\s*+{scanner.END})")):
            self._space = "\n\n"
        closed = yield from self._read_content(_CLOSER)
        if not closed:
            self._release_space()
        return bool(closed)

    def _read_call(self, name: str, *, is_whole: bool) -> Reading[None]:
        while not self.offer.tools:
            self.fault = f"the model called {name!r}, but it was offered no tool"
            yield
        if not is_whole:
            yield from self.break_off()
        self.begin_call(name)
        try:
            yield from literals.read_value(self._scanner, self.add_arguments)
        except Malformed:
            yield from self.break_off()
        yield from self.end_call()
        self._undecided = None
        yield from self._scanner.match(rf"\s*+{_CLOSER}")


def message_rule(lark: Lark, content: str | None, offer: Offer, *, free: bool) -> str:
    """What follows the reasoning, from its header on. `content` is the rule for the answer, or None
    for any text. With `free`, a call need only begin."""
    body = f'(" "? ({literal("<|constrain|>")})? {literal("json")})? {literal(BODY)}'
    choices = [] if offer.required else [f"{literal(FINAL)} {body} {content or lark.any_text()}"]
    if offer.callable and free:
        choices.append(f"({literal(_COMMENTARY)})? {literal(' to=')} {lark.any_text()}")
    for tool in () if free else offer.callable:
        channel, recipient = literal(_COMMENTARY), literal(f" to=functions.{tool.name}")
        arguments = HARMONY.arguments.rule(lark, tool)
        choices.append(f"({channel} {recipient} | {recipient} {channel}) {body} {arguments}")
    last = f"({' | '.join(choices)})"
    if content or offer.required or not offer.callable:
        return lark.rule(last)
    preamble = f"{literal(_COMMENTARY + BODY)} {lark.text_through(END)} {literal(START)}"
    return lark.rule(f"({preamble})? {last}")
