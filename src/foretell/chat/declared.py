"""A reply format that the checkpoint declares as its `response_template`, read by transformers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foretell.chat.literals import as_json
from foretell.chat.parser import Expectation, ReplyParser, ThinkTags
from foretell.chat.tools import Offer
from foretell.core.errors import cause_of, explained
from foretell.core.results import Part, PartKind

_KINDS: Mapping[str, PartKind] = {
    "content": "content",
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
}


def declared_think_tags(declared: Mapping[str, Any]) -> ThinkTags | None:
    for name, field in declared.get("fields", {}).items():
        match _KINDS.get(name), field:
            case "reasoning", {"open": str(opener), "close": str(closer)}:
                return ThinkTags(opener.strip(), closer.strip())
    return None


def declared_triggers(declared: Mapping[str, Any]) -> list[str]:
    """The texts with which a call begins. None are known where a pattern finds it."""
    opener = declared.get("fields", {}).get("tool_calls", {}).get("open", [])
    return [each.strip() for each in ([opener] if isinstance(opener, str) else opener)]


class DeclaredParser:
    """Like ReplyParser, but each call comes whole."""

    def __init__(
        self, declared: Mapping[str, Any], prompt: str, offer: Offer, stops: Sequence[str] = ()
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.may_reason = True
        self.reasoning = False
        self.complete = False
        self.stopped: str | None = None
        self.held = 0
        self.fault: str | None = None
        self._offer = offer
        self._stops = stops
        self._content = ReplyParser(Expectation(), stops)
        self._unread = ""  # the text after the last chunk
        self._after_reasoning = False  # only white space has followed it
        tools: Any = [tool.function for tool in offer.tools]
        with explained("the model's response_template does not work"):
            self._inner = ResponseParser(dict(declared), prompt, tools=tools)
        list(self._parts(self._inner.initial_events))  # the prompt may have opened the reasoning

    @property
    def answer(self) -> str:
        return self._content.answer

    def push(self, text: str, *, last: bool) -> list[Part]:
        self._unread += text
        parts: list[Part] = []
        try:
            parts += self._parts(self._inner.feed(text))
            if last and not self.stopped:
                parts += self._parts(self._inner.finalize()[1])
        except (ValueError, LookupError, TypeError) as error:
            self.fault = f"the reply does not fit the model's response_template: {cause_of(error)}"
        parts += self._content.push("", last=last)
        waits = self.stopped or (self._stops and not last)
        self.held = self._content.held + len(self._unread) if waits else 0
        return parts

    def _parts(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for event in events:
            kind = _KINDS.get(event["field"])
            if self.stopped or self.complete:
                return
            if kind == "reasoning":
                self.reasoning, self._after_reasoning = event["type"] != "region_close", True
            if event["type"] == "region_chunk":
                self._unread = self._unread.partition(event["text"])[2]
                yield from self._chunk(kind, event["text"]) if kind else ()
            elif event["field"] == "tool_calls" and event["type"] == "region_close":
                value = event["value"]
                calls = value if isinstance(value, list) else [value]
                for call in calls if self._offer.parallel else calls[:1]:
                    yield from self._call(call.get("function", call))
                self.complete = not self._offer.parallel

    def _chunk(self, kind: PartKind, text: str) -> Iterator[Part]:
        self.may_reason = False
        if kind == "content":
            answer = text.lstrip() if self._after_reasoning else text
            self._after_reasoning = self._after_reasoning and not answer
            yield from self._content.push(answer, last=False)
            self.stopped = self._content.stopped
        else:
            yield Part(kind, text)

    def _call(self, function: Mapping[str, Any]) -> Iterator[Part]:
        name, arguments = function["name"], as_json(function.get("arguments") or {})
        self.fault = self.fault or self._offer.fault_in(name, arguments)
        yield from (Part("call", name), Part("arguments", arguments))
