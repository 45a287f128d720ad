"""Anthropic's /v1/messages, and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from foretell.chat.messages import text_of
from foretell.core import checks
from foretell.server.blocks import Block, BlocksReply
from foretell.server.bodies import Body, Many, schema_format
from foretell.server.choices import is_finished_call
from foretell.server.encoding import Json
from foretell.server.errors import Failure, ThreadError
from foretell.server.replies import Serving
from foretell.settings.options import Options

# Claude Code begins its system prompt with a line that differs in every request, which would leave
# no prefix to reuse.
_BILLING = "x-anthropic-billing-header:"
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Json]


class MessagesBody(Body):
    messages: Annotated[Many[Message], Field(min_length=1)]
    system: str | Many[Json] | None = None
    tools: Many[Json] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    thread: Json | None = None

    def options(self) -> Options:
        choice = self.tool_choice or {"type": "auto"}
        named = {"any": "required", "auto": "auto", "none": "none"}.get(str(choice.get("type")))
        options = super().options() | {
            "tools": [_function(tool) for tool in self.tools or () if "input_schema" in tool],
            "tool_choice": named or {"name": choice.get("name")},
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        if self.thinking:
            wanted = self.thinking.get("type") != "disabled"
            options["think"] = wanted and self.thinking.get("budget_tokens", True)
        match self.output_format or (self.output_config or {}).get("format"):
            case {"schema": schema}:
                options["response_format"] = schema_format(schema)
        return options

    def warnings(self) -> dict[str, str]:
        warnings = super().warnings()
        if any("input_schema" not in tool for tool in self.tools or ()):
            warnings["tools"] = "those with no input_schema are not implemented, and are ignored"
        return warnings

    def turns(self) -> list[Json]:
        if self.thread:
            raise ThreadError("this server stores nothing, so send all the messages and no thread")
        parts = (
            [{"type": "text", "text": self.system}] if isinstance(self.system, str) else self.system
        )
        texts = (text_of([part]) for part in parts or ())
        system = "\n\n".join(text for text in texts if not text.startswith(_BILLING))
        turns = [turn for message in self.messages for turn in _turns(message)]
        return [{"role": "system", "content": system}, *turns] if system else turns


def _function(tool: Json) -> Json:
    kept = {key: tool.get(key) for key in ("name", "description", "strict")}
    return kept | {"parameters": tool["input_schema"]}


def _turns(message: Message) -> Iterator[Json]:
    """Each result of a tool is a turn of its own."""
    if isinstance(message.content, str):
        yield dict(message)
        return
    texts, turn = [], Json(role=message.role)
    for block in message.content:
        match block:
            case {"type": "text"}:
                texts.append(text_of([block]))
            case {"type": "thinking", "thinking": text}:
                turn["reasoning_content"] = text
            case {"type": "tool_use", "name": name}:
                call = {"id": block.get("id"), "name": name, "arguments": block.get("input")}
                turn.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result"}:
                result = "Error: " * bool(block.get("is_error")) + text_of(block.get("content"))
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case {"type": "redacted_thinking"}:
                pass
            case _:
                expected = "text, thinking, tool_use or tool_result"
                raise checks.refusal("each block of content", expected, block.get("type"))
    if texts or len(turn) > 1 or not message.content:
        yield turn | {"content": "\n\n".join(texts)}


class MessagesReply(BlocksReply):
    def begin(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self.jobs[0].generation.request.prompt), "output_tokens": 0}
        yield {"type": "message_start", "message": self._head() | {"content": [], "usage": usage}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def added(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._usage(),
            **self.extras(),
        }
        yield {"type": "message_stop"}

    def failed(self, failure: Failure) -> Json:
        return failure.anthropic_body()

    def whole(self) -> Json:
        content = {"content": list(map(_block, self.blocks)), "usage": self._usage()}
        return self._head() | self._stop() | content | self.extras()

    def _head(self) -> Json:
        return {
            "id": f"msg_{self.serving.exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": self.serving.settings.name,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _stop(self) -> Json:
        result, stop = self.results[0], self.jobs[0].generation.stop_string
        reason = "max_tokens" if result.finish_reason == "length" else "end_turn"
        reason = "stop_sequence" if stop else "tool_use" if is_finished_call(result) else reason
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        stats = self.results[0].stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.new_tokens,
        }


def _block(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    with suppress(ValueError):  # it has just begun, or was cut off
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _options(serving: Serving, body: MessagesBody) -> Options:
    """In this API a model reasons only when asked, unless the server says otherwise."""
    return Options(think=serving.settings.think or False) | body.options()


def messages(serving: Serving, body: MessagesBody) -> MessagesReply:
    options = _options(serving, body)
    request = serving.read_chat(body.turns(), options)
    return MessagesReply(serving, serving.runtime.job_for(request, options))


def count_tokens(serving: Serving, body: MessagesBody) -> Json:
    return {"input_tokens": len(serving.count(body.turns(), _options(serving, body)))}
