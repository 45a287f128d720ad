"""A conversation into the text of a prompt, through the model's own template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from foretell.chat.controls import Controls
from foretell.chat.fidelity import first_lost
from foretell.chat.fitting import fitted, plain
from foretell.chat.formats import CallFormat
from foretell.chat.listing import Lister, definitions, instructions
from foretell.chat.messages import Turn
from foretell.chat.probes import EFFORTS, Probes
from foretell.chat.tools import Tool
from foretell.core.errors import ForetellError, explained
from foretell.core.sequence import Conversation
from foretell.text.limits import TemplateLimitError
from foretell.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Renderer:
    tokenizer: Tokenizer
    probes: Probes
    controls: Controls
    format: CallFormat
    is_general: bool  # the format is not the template's own

    def render(
        self, turns: list[Turn], variables: dict[str, Any], tools: Sequence[Tool]
    ) -> tuple[str, Conversation]:
        """The first form of the conversation that the template passes on whole.

        The text may hold marks, so `tokens` must see its tokens.
        """
        refusals = []
        with explained("the messages or the tools cannot be written as a prompt"):
            turns = self.controls.marked_turns(turns)
            tools = [Tool(self.controls.marked(tool.function)) for tool in tools]
            for form in self._forms(turns, self._with_effort(variables), tools):
                try:
                    return self._checked(form, tools), form
                except TemplateLimitError:
                    raise
                except ForetellError as refusal:
                    refusals.append(refusal)
        raise refusals[-1]

    def tokens(self, text: str, encoded: list[int]) -> list[int]:
        return self.controls.unmarked(encoded) if self.controls.mark in text else encoded

    def _forms(
        self, turns: list[Turn], variables: dict[str, Any], tools: Sequence[Tool]
    ) -> Iterator[Conversation]:
        """From the template's own to the plainest."""
        probes, format = self.probes, self.format
        functions, listing = self._offered(tools)
        if functions:
            own = variables | {"tools": functions}
            yield Conversation(fitted(turns, probes, format, listing), own)
            yield Conversation(plain(turns, probes, format, listing), own)
        listing = instructions(tools, format) if tools else ""
        if not functions:
            yield Conversation(fitted(turns, probes, format, listing), variables)
        yield Conversation(plain(turns, probes, format, listing), variables)

    def _offered(self, tools: Sequence[Tool]) -> tuple[list[Any], str]:
        """The tools for the template, and a text for what it would not say of them."""
        if not tools or self.is_general or not self.probes.takes_tools:
            return [], ""
        listed = list(map(self._lister.listed, tools))
        partial = [tool for tool, each in zip(tools, listed, strict=True) if not each.is_whole]
        return (
            [{"type": "function", "function": each.function} for each in listed if each.function],
            definitions(partial) if partial else "",
        )

    @cached_property
    def _lister(self) -> Lister:
        return Lister(self.probes)

    def _with_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The template's nearest level, and the higher of two that are as near."""
        asked = variables.get("reasoning_effort")
        if asked not in EFFORTS or "reasoning_effort" not in self.probes.source:
            return variables
        levels = [each for each in reversed(self.probes.efforts) if each != "none" or each == asked]
        place = EFFORTS.index
        nearest = min(levels, key=lambda each: abs(place(each) - place(asked)), default=asked)
        return variables | {"reasoning_effort": nearest}

    def _checked(self, form: Conversation, tools: Sequence[Tool]) -> str:
        turns = list(map(dict, form.messages))
        text = self.tokenizer.render_chat(self.probes.shaped(turns), form.variables)
        names = [tool.name for tool in tools]
        if lost := first_lost(text, turns, names, self.probes.think_tags):
            start, source = (each.replace(self.controls.mark, "")[:60] for each in lost)
            raise ForetellError(
                f"the chat template of {self.tokenizer.name} leaves out {start!r}, from {source}"
            )
        if self.probes.drops_user and "chat_template" not in form.variables:
            # A very short text may be found in the template's own words.
            raise ForetellError(f"the chat template of {self.tokenizer.name} writes no user's text")
        return text
