"""A reply format that the checkpoint declares as its `response_template`, read by transformers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from foretell.chat.literals import as_json
from foretell.chat.parser import ThinkTags
from foretell.chat.tools import Offer
from foretell.core.errors import explained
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


class DeclaredParser:
    """Like ReplyParser, but each call comes whole, and no white space is dropped."""

    def __init__(self, declared: Mapping[str, Any], prompt: str, offer: Offer) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.may_reason = True
        self.reasoning = False
        self.complete = False
        self._offer = offer
        tools: Any = [tool.function for tool in offer.tools]
        with explained("the model's response_template does not work"):
            self._inner = ResponseParser(dict(declared), prompt, tools=tools)
        list(self._parts(self._inner.initial_events))  # the prompt may have opened the reasoning

    def push(self, text: str, *, last: bool) -> list[Part]:
        with explained("the reply does not fit the model's response_template"):
            events = self._inner.feed(text)
            if last:
                with suppress(ValueError):  # a reply that is cut off lacks required fields
                    events += self._inner.finalize()[1]
            return list(self._parts(events))

    def _parts(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for event in events:
            kind = _KINDS.get(event["field"])
            if kind == "reasoning":
                self.reasoning = event["type"] != "region_close"
            if kind and event["type"] == "region_chunk":
                self.may_reason = False
                yield Part(kind, event["text"])
            elif event["field"] == "tool_calls" and event["type"] == "region_close":
                value = event["value"]
                for call in value if isinstance(value, list) else [value]:
                    function = call.get("function", call)
                    if not self.complete:
                        yield Part("call", function["name"])
                        yield Part("arguments", as_json(function.get("arguments") or {}))
                    self.complete = not self._offer.parallel
