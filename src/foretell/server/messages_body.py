"""A request to Anthropic's /v1/messages, as the messages and options of a chat."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from foretell.chat.contents import text_of
from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.server.bodies import Body, Effort, Many
from foretell.server.encoding import Json
from foretell.server.errors import ThreadError
from foretell.server.unimplemented import refuse_unimplemented
from foretell.settings.options import Options

# Claude Code begins its system prompt with a line that differs from request to request, which would
# leave no prefix to reuse.
_BILLING = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class OutputConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None
    format: Json | None = None


class ContextManagement(BaseModel):
    edits: Many[Json] | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Json] = ""
    # Of a system message.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and not self.output_config:
            raise ValueError("a message needs content")
        return self


class MessagesBody(Body):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Json] | None = None
    tools: Many[Json] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    context_management: ContextManagement = ContextManagement()
    metadata: Json | None = None
    thread: Json | None = None

    def options(self) -> Options:
        refuse_unimplemented(
            self.output_config.model_extra or {}, {"task_budget": ()}, "output_config."
        )
        if not all(map(_keeps_all, self.context_management.edits or ())):
            raise ForetellError("context_management cannot clear or compact anything here")
        choice = self.tool_choice or {"type": "auto"}
        named = {"any": "required", "auto": "auto", "none": "none"}.get(str(choice.get("type")))
        options = super().options() | {
            "tools": [_function(tool) for tool in self.tools or () if not _is_search(tool)],
            "tool_choice": named or {"name": choice.get("name")},
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        if self.thinking:
            wanted = self.thinking.get("type") != "disabled"
            options["think"] = wanted and self.thinking.get("budget_tokens", True)
        if effort := self._effort():  # in this API it does not switch reasoning on
            variables = self.chat_template_kwargs or {}
            options["chat_template_kwargs"] = {"reasoning_effort": effort, **variables}
        return options

    def turns(self) -> list[Json]:
        if self.thread:
            raise ThreadError("this server stores nothing, so send all the messages and no thread")
        parts = [_text(self.system)] if isinstance(self.system, str) else self.system or []
        texts = (_BILLING.sub("", text_of([part])) for part in parts)
        system = [_text(text) for text in texts if text]
        turns = [{"role": "system", "content": system}] if system else []
        asked = max((i for i, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and index < asked
            if message.role != "system" or (message.content and not is_cleared):
                turns += _turns(message)
        return turns

    def _effort(self) -> Effort | None:
        """A system message can change it in mid-conversation."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((each.effort for each in reversed(configs) if each and each.effort), None)

    def _labels(self) -> list[object]:
        return [*super()._labels(), (self.metadata or {}).get("user_id")]

    def _own_format(self) -> Json | None:
        given = self.output_format or self.output_config.format
        return given and {"type": "json_schema", **given}


def _keeps_all(edit: Json) -> bool:
    """Claude Code sends such an edit with every request."""
    is_thinking = str(edit.get("type")).startswith("clear_thinking")
    return is_thinking and edit.get("keep") in ("all", {"type": "all"})


def _is_search(tool: Json) -> bool:
    """The server's own search among deferred tools. Those are all offered, which leaves it none."""
    return str(tool.get("type")).startswith("tool_search_tool_")


def _function(tool: Json) -> Json:
    if "input_schema" not in tool:
        name = tool.get("type") or tool.get("name")
        expected = "one with an input_schema, since Anthropic's own are not implemented"
        raise checks.refusal("each tool", expected, name)
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    if examples := tool.get("input_examples"):
        shown = json.dumps(examples, ensure_ascii=False)
        function["description"] = f"{function['description'] or ''}\nExample inputs: {shown}"
    return function | {"parameters": tool["input_schema"]}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _turns(message: Message) -> Iterator[Json]:
    """Each result of a tool is a turn of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    texts, turn, has_results = [], Json(role=message.role), False
    for block in message.content:
        match block:
            case {"type": "text" | "document" | "search_result"}:
                texts.append(_text(text_of([block])))
            case {"type": "thinking", "thinking": text}:
                turn.setdefault("reasoning_content", []).append(_text(text))
            case {"type": "tool_use", "name": name}:
                call = {"id": block.get("id"), "name": name, "arguments": block.get("input")}
                turn.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result"}:
                result, has_results = block.get("content"), True
                result = "Error: " * bool(block.get("is_error")) + text_of(result, from_tool=True)
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case {"type": "redacted_thinking"}:  # encrypted, and only Anthropic's models read it
                pass
            case _:
                expected = "text, a document of text, thinking, tool_use or tool_result"
                raise checks.refusal("each block of content", expected, block.get("type"))
    if has_results and all(_is_reminder(each["text"]) for each in texts):
        turn["role"] = "system"
    if texts or len(turn) > 1 or not message.content:
        yield turn | {"content": texts}


def _is_reminder(text: str) -> bool:
    """Claude Code puts these beside a tool's results. They are not the user's next turn."""
    text = text.strip()
    return text.startswith("<system-reminder>") and text.endswith("</system-reminder>")
