"""What a chat template can do, found by rendering small conversations through it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import regex

from foretell.chat.declared import declared_think_tags
from foretell.chat.formats import FORMATS, CallFormat
from foretell.chat.messages import Turn
from foretell.chat.parser import Expectation, ReplyParser, ThinkTags
from foretell.chat.tools import Offer, Tool
from foretell.core.errors import ForetellError
from foretell.text.tokenizer import Tokenizer

_THINK_TAGS = (
    ThinkTags("[THINK]", "[/THINK]"),
    ThinkTags("<|channel>", "<channel|>", "thought"),
    ThinkTags("<|START_THINKING|>", "<|END_THINKING|>"),
)
_NAME, _ARGUMENTS = "probe_tool", {"count": 7, "place": "probe value"}
_FIELDS = {"count": {"type": "integer"}, "place": {"type": "string"}}
_PARAMETERS = {
    "type": "object",
    "properties": {key: field | {"description": key} for key, field in _FIELDS.items()},
    "required": list(_FIELDS),
}
_TOOL = {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}
_SHORT_ID, _LONG_ID = "probe0001", "call_0123456789abcdef01234567"


def _said(role: str, mark: str = "", **more: Any) -> Turn:
    return {"role": role, "content": f"probe {mark or role}", **more}


def _calling(call_id: str = _SHORT_ID, **more: Any) -> Turn:
    function = {"name": _NAME, "arguments": _ARGUMENTS}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call], **more}


_USER, _ANSWER = _said("user"), _said("assistant")
_RESULT = _said("tool", tool_call_id=_SHORT_ID, name=_NAME)


class Probes:
    """Each probe runs when its result is first needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.inner.chat_template)
        self.added: dict[str, int] = tokenizer.inner.get_added_vocab()

    @cached_property
    def takes_system(self) -> bool:
        return "probe system" in self._render([_said("system"), _USER])

    @cached_property
    def takes_later_system(self) -> bool:
        turns = [
            _said("system"),
            _said("system", "second"),
            _USER,
            _ANSWER,
            _said("system", "late"),
        ]
        return all(f"probe {mark}" in self._render([*turns, _USER]) for mark in ("second", "late"))

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return bool(self._render([_USER, _USER, _ANSWER, _ANSWER, _USER]))

    @cached_property
    def takes_tools(self) -> bool:
        return _NAME in self._render([_USER], _TOOL)

    @cached_property
    def needs_descriptions(self) -> bool:
        return not self._render([_USER], {"name": _NAME, "parameters": _PARAMETERS})

    @cached_property
    def renders_calls(self) -> bool:
        return "probe value" in self._reply(_calling())

    @cached_property
    def takes_parallel_calls(self) -> bool:
        twice = _calling(tool_calls=_calling()["tool_calls"] * 2)
        return self._reply(twice).count("probe value") == 2

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._reply(_calling(_LONG_ID)))

    @cached_property
    def takes_results(self) -> bool:
        calling = _calling() if self.renders_calls else _ANSWER
        return "probe tool" in self._render([_USER, calling, _RESULT], _TOOL)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template looks for a past turn's reasoning."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            for turn in (_ANSWER, _calling()):
                if "probe thought" in self._reply(turn | {key: "probe thought"}):
                    return key
        return None

    @cached_property
    def think_tags(self) -> ThinkTags | None:
        """The reasoning tags that the checkpoint names anywhere."""
        places = (self.source, self._render([_USER]), " ".join(self.added))
        for place in places:
            if known := next((tags for tags in _THINK_TAGS if tags.opener in place), None):
                return known
            if found := regex.search(r"</?((?:\w+:)?think(?::\w+)?)>", place):
                return ThinkTags(f"<{found[1]}>", f"</{found[1]}>")
        return declared_think_tags(self.declared or {})

    @cached_property
    def splits_reasoning(self) -> bool:
        """False if the template writes reasoning, and not before the closing tag that is known."""
        if not self.reasoning_key:
            return True
        turns = (each | {self.reasoning_key: "probe thought"} for each in (_ANSWER, _calling()))
        rest = "".join(map(self._reply, turns)).partition("probe thought")[2].lstrip()
        return bool(self.think_tags and rest.startswith(self.think_tags.closer)) or "<" not in rest

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format that parses a rendered call, or else one that the prompt asks for."""
        if reply := self._reply(_calling()) if self.renders_calls else "":
            reading = [each for each in FORMATS if self._reads(each, reply)]
            exact = (each for each in reading if each.write([(_NAME, _ARGUMENTS)]) in reply)
            return next(exact, reading[0] if reading else None)
        prompt = self._render([_USER], _TOOL) if self.takes_tools else ""
        return next((f for f in FORMATS if f.hint and regex.search(f.hint, prompt)), None)

    @cached_property
    def declared(self) -> Any:
        return getattr(self._tokenizer.inner, "response_template", None)

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The added tokens that close an answer, and a turn of calls."""
        rests = [self._reply(_ANSWER).partition("probe assistant")[2]]
        if self.renders_calls and self.call_format:
            last = self.call_format.write([(_NAME, _ARGUMENTS)]).rpartition("probe value")[2]
            rests.append(self._reply(_calling()).partition("probe value" + last)[2])
        tags = (text for text in self.added if (text.strip() and "<" in text) or "[" in text)
        return frozenset(
            self.added[tag] for tag in tags if any(rest.lstrip().startswith(tag) for rest in rests)
        )

    def _reads(self, format: CallFormat, reply: str) -> bool:
        if not format.trigger:  # then the call must be all that follows the generation prompt
            reply = reply.removeprefix(self._render([_USER], _TOOL).rpartition("probe user")[2])
        offer = Offer((Tool(_TOOL),))
        parts = ReplyParser(Expectation(formats=[format], offer=offer)).push(reply, last=True)
        names = [part.text for part in parts if part.kind == "call"]
        arguments = "".join(part.text for part in parts if part.kind == "arguments")
        return (names, arguments) == ([_NAME], json.dumps(_ARGUMENTS))

    def _reply(self, turn: Turn) -> str:
        """All that follows the user's text."""
        text = self._render([_USER, turn], _TOOL if "tool_calls" in turn else None)
        return text.rpartition("probe user")[2]

    def _render(self, turns: Sequence[Turn], function: Any = None) -> str:
        """Empty if the template refuses."""
        variables: dict[str, Any] = {"add_generation_prompt": turns[-1]["role"] != "assistant"}
        if function:
            variables["tools"] = [{"type": "function", "function": function}]
        with suppress(ForetellError):
            return self._tokenizer.render_chat(turns, variables)
        return ""
