"""Anthropic's /v1/messages, and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator

from foretell.server.blocks import Block, BlocksReply
from foretell.server.choices import is_finished_call
from foretell.server.encoding import Json
from foretell.server.errors import Failure
from foretell.server.messages_body import MessagesBody
from foretell.server.replies import Serving
from foretell.settings.options import Options

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    def begin(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self.requests[0].prompt), "output_tokens": 0}
        yield {"type": "message_start", "message": self._head() | {"content": [], "usage": usage}}

    def waiting(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def added(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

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
        # An input must be an object, and any object would pass for the whole of a cut call's.
        blocks = [_block(block) for block in self.blocks if not block.is_cut_call]
        content = {"content": blocks or [_block(Block(0, "content"))], "usage": self._usage()}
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
        result, stop = self.results[0], self.results[0].stop_string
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
    arguments = json.loads(block.text or "{}")  # there is no text when it opens
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _options(serving: Serving, body: MessagesBody) -> Options:
    """In this API a model reasons only when asked, unless the server says otherwise."""
    return Options(think=False) | serving.options(body)


def messages(serving: Serving, body: MessagesBody) -> MessagesReply:
    return MessagesReply(serving, serving.read(body.turns(), _options(serving, body), body))


def count_tokens(serving: Serving, body: MessagesBody) -> Json:
    return {
        "input_tokens": len(serving.counter.begin(body.turns(), _options(serving, body)).prompt)
    }
