"""Tool calls, for models that write them as JSON between <tool_call> tags."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from foretell.core.errors import ForetellError
from foretell.server.schemas import Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Call = dict[str, Any]


def takes_tools(template: object) -> bool:
    return "tools" in str(template) and OPEN in str(template)


def forced_call_format(tools: Sequence[Tool], choice: Tool | None) -> dict[str, Any]:
    """The response format of one call to the chosen tool, or to any."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": tool.function.name},
                # The id keeps a tool's own $refs pointing within its parameters.
                "arguments": {
                    "$id": f"tool{i}",
                    "type": "object",
                    **(tool.function.parameters or {}),
                },
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for i, tool in enumerate(tools)
        if choice is None or tool.function.name == choice.function.name
    ]
    if not calls:
        raise ForetellError("tool_choice asks for a tool that is not in tools")
    return {"type": "json_schema", "json_schema": {"schema": {"anyOf": calls}}}


class CallParser:
    """Splits text into content and whole calls. How the text is cut into pieces does not matter."""

    def __init__(self, *, opened: bool) -> None:
        self.count = 0
        self._held = OPEN if opened else ""

    def push(self, text: str, *, last: bool) -> tuple[str, list[Call]]:
        self._held += text
        content, calls = "", []
        while True:
            before, opener, rest = self._held.partition(OPEN)
            block, closer, after = rest.partition(CLOSE)
            if not opener or not (closer or last):
                break
            call = self._parse(block)
            content += before.rstrip() if call else before + opener + block + closer
            calls += [call] if call else []
            self._held = after
        if last:
            certain = self._held.rstrip() if self.count else self._held
        else:  # white space waits too, since it is dropped if a call follows
            starts = (n for n in range(len(OPEN), 0, -1) if before.endswith(OPEN[:n]))
            certain = before[: len(before) - (0 if opener else next(starts, 0))].rstrip()
        self._held = self._held[len(certain) :]
        return content + certain, calls

    def _parse(self, block: str) -> Call | None:
        try:
            call = json.loads(block)
        except (ValueError, RecursionError):
            return None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return None
        arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False)
        self.count += 1
        return {
            "index": self.count - 1,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call["name"], "arguments": arguments},
        }
