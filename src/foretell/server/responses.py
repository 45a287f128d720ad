"""/v1/responses, without state: a client sends the whole conversation each time."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from foretell.chat.messages import text_of
from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.engine.scheduler import Job
from foretell.server.blocks import Block, BlocksReply
from foretell.server.bodies import Body, Many, schema_format, with_effort
from foretell.server.encoding import Json
from foretell.server.errors import Failure
from foretell.server.replies import Serving
from foretell.settings.options import Options

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED = {"instructions", "temperature", "top_p", "text", "reasoning", "metadata"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class ResponsesBody(Body):
    input: str | Many[Json]
    instructions: str | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Json | None = None
    metadata: Json | None = None

    def options(self) -> Options:
        effort = (self.reasoning or {}).get("effort")
        options = with_effort(super().options(), effort and str(effort)) | {
            "tools": [tool for tool in self.tools or () if tool.get("type") == "function"],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        match (self.text or {}).get("format"):
            case {"type": "json_schema", "schema": schema}:
                options["response_format"] = schema_format(schema)
            case given if given:
                options["response_format"] = given
        return options

    def warnings(self) -> dict[str, str]:
        warnings = super().warnings()
        if any(tool.get("type") != "function" for tool in self.tools or ()):
            warnings["tools"] = "only function tools are implemented, and the others are ignored"
        if (self.model_extra or {}).get("top_logprobs"):
            warnings["top_logprobs"] = "not implemented on this route"
        return warnings

    def turns(self) -> list[Json]:
        if stateful := [name for name in _STATEFUL if (self.model_extra or {}).get(name)]:
            raise ForetellError(f"this server stores nothing, so it takes no {stateful[0]}")
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(turns, item)
        if not turns:
            raise ForetellError("input is empty")
        return turns


def _add(turns: list[Json], item: Json) -> None:
    """The items of one of the model's turns become one message."""

    def own_turn(*later_keys: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, later_keys)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    match {"type": "message", **item}:
        case {"type": "message", "role": "assistant", "content": content}:
            own_turn("content")["content"] = text_of(content)
        case {"type": "message", "role": role, "content": content}:
            turns.append({"role": role, "content": content})
        case {"type": "reasoning"}:
            text = text_of(item.get("content") or item.get("summary"))
            own_turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        case {"type": "function_call", "call_id": call_id}:
            own_turn().setdefault("tool_calls", []).append({"id": call_id, "function": item})
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            turns.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case other:
            expected = "a whole message, reasoning, function_call or function_call_output"
            raise checks.refusal("each item of input", expected, other["type"])


class ResponsesReply(BlocksReply):
    def __init__(self, serving: Serving, job: Job, body: ResponsesBody) -> None:
        super().__init__(serving, job)
        self._numbers = count()
        self._head = {name: getattr(body, name) for name in _ECHOED} | {
            "id": f"resp_{serving.exchange.id}",
            "object": "response",
            "created_at": serving.created,
            "model": serving.settings.name,
            "max_output_tokens": body.max_tokens,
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

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def added(self, block: Block, text: str) -> Json:
        kind = _TEXT_TYPES.get(block.kind, "function_call_arguments")
        return self._event(f"{kind}.delta", **self._place(block), delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        place = self._place(block)
        if block.kind == "call":
            yield self._event(
                "function_call_arguments.done", **place, name=block.name, arguments=block.text
            )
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
        error = {"code": "server_error", "message": failure.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": error})

    def whole(self) -> Json:
        stats = self.results[0].stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.jobs[0].generation.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        return {
            **self._head,
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": usage,
            **self.extras(),
        }

    @property
    def _is_cut(self) -> bool:
        return bool(self.results) and self.results[0].finish_reason == "length"

    def _item(self, block: Block) -> Json:
        is_cut = self._is_cut and block is self.blocks[-1]
        item = {"id": self._id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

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
    options = body.options()
    request = serving.read_chat(body.turns(), options)
    return ResponsesReply(serving, serving.runtime.job_for(request, options), body)
