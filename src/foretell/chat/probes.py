"""What a chat template can do, found by rendering small conversations through it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import regex

from foretell.chat import harmony
from foretell.chat.declared import declared_think_tags
from foretell.chat.formats import FORMATS, CallFormat
from foretell.chat.messages import Turn
from foretell.chat.parser import Expectation, ReplyParser, ThinkTags
from foretell.chat.tools import Offer, Tool
from foretell.core.errors import ForetellError
from foretell.text.limits import TemplateLimitError
from foretell.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_THINK_TAGS = (
    ThinkTags("[THINK]", "[/THINK]"),
    ThinkTags("<|channel>", "<channel|>", "thought"),
    ThinkTags("<|START_THINKING|>", "<|END_THINKING|>"),
    harmony.THINK,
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


def _in_parts(turns: Sequence[Turn]) -> list[Turn]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


_USER, _ANSWER, _AGAIN = _said("user"), _said("assistant"), _said("user", "again")
_RESULT = _said("tool", tool_call_id=_SHORT_ID, name=_NAME)


class Probes:
    """Each probe runs when its result is first needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.inner.chat_template)
        self.added: dict[str, int] = tokenizer.inner.get_added_vocab()

    @cached_property
    def drops_user(self) -> bool:
        """As does a template that is only a name, such as "chatml"."""
        text = self._render([_USER])
        return bool(text) and "probe user" not in text

    @cached_property
    def takes_system(self) -> bool:
        return "probe system" in self._render([_said("system"), _USER])

    @cached_property
    def takes_system_with_results(self) -> bool:
        return "probe system" in self._render([_said("system"), *self._loop], _TOOL)

    @cached_property
    def takes_later_system(self) -> bool:
        """In its place, since at the top it would change the start of a cached prompt. And if it
        comes last, the prompt must still end by asking for an answer."""
        first, second, late = _said("system"), _said("system", "second"), _said("system", "late")

        def last_word(turns: Sequence[Turn]) -> list[str]:
            return regex.findall(r"\w+", self._render(turns, _TOOL))[-1:]

        places = [[_USER], self._loop] if self.takes_results else [[_USER]]
        return self._shows([first, second, _USER, _ANSWER, late, _AGAIN]) and all(
            self._shows([*turns, late], _TOOL) and last_word([*turns, late]) == last_word(turns)
            for turns in places
        )

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows([_USER, _AGAIN, _ANSWER, _said("assistant", "more"), _said("user", "z")])

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._shows([*self._loop, _AGAIN], _TOOL)

    @cached_property
    def needs_parts(self) -> bool:
        """Templates of models that also see images may read only lists of parts."""
        plain, parts = (self._attempt(turns, {}) for turns in ([_USER], _in_parts([_USER])))
        return "probe user" not in plain and "probe user" in parts and "'text'" not in parts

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
        return "probe tool" in self._render(self._loop, _TOOL)

    @cached_property
    def takes_text_with_calls(self) -> bool:
        return "probe text" in self._render([_USER, _calling(content="probe text"), _RESULT], _TOOL)

    @cached_property
    def efforts(self) -> Sequence[str]:
        """The levels of `reasoning_effort` that it takes. Some templates write any word that they
        are given, so an unusual level counts only if the template names it."""
        return [
            level
            for level in EFFORTS
            if level in _USUAL_EFFORTS or regex.search(f"['\"]{level}['\"]", self.source)
            if self._render([_USER], reasoning_effort=level)
        ]

    @cached_property
    def needs_effort(self) -> bool:
        """Whether it reasons only when it is given a level of effort."""
        efforts: list[dict[str, Any]] = [{}, {"reasoning_effort": "high"}]
        texts = (self._render([_USER], enable_thinking=True, thinking=True, **e) for e in efforts)
        tags = self.think_tags
        return bool(tags and [t.rstrip().endswith(tags.closer) for t in texts] == [True, False])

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
        if f"{harmony.FINAL}{harmony.BODY}probe assistant" in self._reply(_ANSWER):
            return harmony.HARMONY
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

    def shaped(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """With their content in the form that the template reads."""
        return _in_parts(turns) if self.needs_parts else turns

    def listing(self, function: Mapping[str, Any]) -> str:
        """A short prompt that offers this one tool. It is empty if the template refuses."""
        return self._render([_USER], function)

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

    @property
    def _loop(self) -> list[Turn]:
        return [_USER, _calling() if self.renders_calls else _ANSWER, _RESULT]

    def _shows(self, turns: Sequence[Turn], function: Any = None) -> bool:
        """Whether the turns' texts are all written, in order and apart."""
        texts = [turn["content"] for turn in turns if turn["content"]]
        return bool(regex.search("(?s)" + ".+".join(texts), self._render(turns, function)))

    def _render(self, turns: Sequence[Turn], function: Any = None, **variables: Any) -> str:
        variables["add_generation_prompt"] = turns[-1]["role"] != "assistant"
        if function:
            variables["tools"] = [{"type": "function", "function": function}]
        return self._attempt(self.shaped(turns), variables)

    def _attempt(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """Empty if the template refuses."""
        try:
            return self._tokenizer.render_chat(turns, variables)
        except TemplateLimitError:  # every other probe would take as long
            raise
        except ForetellError:
            return ""
