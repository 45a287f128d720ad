"""/v1/responses, without state: a client sends the whole conversation each time."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from foretell.core.errors import AnswerError, ContextLengthError
from foretell.engine.request import Request
from foretell.server.blocks import Block, BlocksReply
from foretell.server.encoding import Json
from foretell.server.errors import Failure
from foretell.server.replies import Serving
from foretell.server.responses_body import ResponsesBody
from foretell.server.toolbox import input_of
from foretell.text.response_format import ResponseFormat

_ECHOED = {"instructions", "temperature", "top_p", "text", "metadata"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class ResponsesReply(BlocksReply):
    def __init__(self, serving: Serving, body: ResponsesBody, *requests: Request) -> None:
        super().__init__(serving, *requests)
        self._numbers = count()
        self._toolbox = body.toolbox
        self._grammars = {  # compiled here, off the event loop
            name: serving.model.requests.chat.compile(format)
            for name, each in body.toolbox.by_name.items()
            if (format := ResponseFormat.read(each.format))
        }
        self._head = {name: getattr(body, name) for name in _ECHOED} | {
            "id": f"resp_{serving.exchange.id}",
            "object": "response",
            "created_at": serving.created,
            "model": serving.settings.name,
            "max_output_tokens": dict(body)["max_tokens"],
            "reasoning": body.reasoning.model_dump(),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._head)
        yield self._event("in_progress", response=self._head)

    def waiting(self) -> Json:
        """Codex CLI's idle limit is reset by events, and not by comments."""
        return self._event("in_progress", response=self._head)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_whole=False) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def added(self, block: Block, text: str) -> Iterator[Json]:
        """Only a function's arguments are the JSON that the model writes. Others come whole."""
        if block.kind != "call" or self._toolbox.called(block.name).kind == "function":
            kind = _TEXT_TYPES.get(block.kind, "function_call_arguments")
            yield self._event(f"{kind}.delta", **self._place(block), delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        place, tool = self._place(block), self._toolbox.called(block.name)
        if block.kind == "call" and tool.kind == "custom":
            text = input_of(block.name, block.text)
            if (grammar := self._grammars.get(block.name)) and not grammar.accepts(text):
                raise AnswerError(f"the model's call to {block.name!r} breaks the tool's grammar")
            yield self._event("custom_tool_call_input.delta", **place, delta=text)
            yield self._event("custom_tool_call_input.done", **place, input=text)
        elif block.kind == "call":
            if tool.kind == "function":
                done = {"name": tool.address.name, "arguments": block.text}
                yield self._event("function_call_arguments.done", **place, **done)
        else:
            yield self._event(
                f"{_TEXT_TYPES[block.kind]}.done", **place, text=block.text, logprobs=[]
            )
            yield self._event("content_part.done", **place, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failed(self, failure: Failure) -> Json:
        is_full = failure.code == "context_length_exceeded"
        error = {"code": failure.code if is_full else "server_error", "message": failure.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": error})

    def whole(self) -> Json:
        stats, is_cut = self.results[0].stats, self.blocks[-1].is_cut
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.results[0].reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        return {
            **self._head,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": usage,
            **self.extras(),
        }

    def _item(self, block: Block, *, is_whole: bool = True) -> Json:
        item = {"id": self._id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            return item | self._call(block, is_whole=is_whole and not block.is_cut)
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

    def _call(self, block: Block, *, is_whole: bool) -> Json:
        (namespace, name), kind, *_ = self._toolbox.called(block.name)
        call: Json = {"call_id": block.id}
        if kind == "tool_search":
            arguments = json.loads(block.text) if is_whole else {}
            return call | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments,
            }
        call |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            text = input_of(name, block.text) if is_whole else ""
            return call | {"type": "custom_tool_call", "input": text}
        return call | {"type": "function_call", "arguments": block.text}

    def _id(self, block: Block) -> str:
        prefix = {"call": "fc", "reasoning": "rs", "content": "msg"}[block.kind]
        return f"{prefix}_{self.serving.exchange.id}{block.index}"

    def _place(self, block: Block) -> Json:
        return {"item_id": self._id(block), "output_index": block.index, "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    notes: Json = {"annotations": [], "logprobs": []} if block.kind == "content" else {}
    return {"type": _TEXT_TYPES[block.kind], "text": block.text, **notes}


def responses(serving: Serving, body: ResponsesBody) -> ResponsesReply:
    try:
        return ResponsesReply(
            serving, body, serving.read(body.turns(), serving.options(body), body)
        )
    except ContextLengthError as error:
        if not body.stream:
            raise
        reply = ResponsesReply(serving, body)  # Codex CLI knows a full context only in this form
        reply.refusal = error.with_traceback(None)
        return reply
