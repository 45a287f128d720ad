"""A conversation into the text of a prompt, through the model's own template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foretell.chat.controls import Controls
from foretell.chat.fitting import fitted
from foretell.chat.formats import CallFormat
from foretell.chat.messages import Turn
from foretell.chat.probes import Probes
from foretell.chat.tools import Tool
from foretell.core.sequence import Conversation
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
        """The text may hold marks, so `tokens` must see its tokens."""
        controls, probes = self.controls, self.probes
        tools = [Tool(controls.marked(tool.function)) for tool in tools]
        if tools and probes.takes_tools and not self.is_general:
            blank = {"description": ""} if probes.needs_descriptions else {}
            functions = ({**tool.function, **blank, **tool.function} for tool in tools)
            variables["tools"] = [{"type": "function", "function": each} for each in functions]
            tools = []
        turns = fitted(list(map(controls.marked_turn, turns)), probes, self.format, tools)
        return self.tokenizer.render_chat(turns, variables), Conversation(turns, variables)

    def tokens(self, text: str, encoded: list[int]) -> list[int]:
        return self.controls.unmarked(encoded) if self.controls.mark in text else encoded
