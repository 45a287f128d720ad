"""/v1/responses, without state: a client sends the whole conversation each time."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

from pydantic import BaseModel, ConfigDict

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.engine.request import Request
from foretell.server.blocks import Block, BlocksReply
from foretell.server.bodies import Body, Effort, Many, with_effort
from foretell.server.encoding import Json
from foretell.server.errors import Failure
from foretell.server.replies import Serving
from foretell.server.toolbox import Address, Toolbox, is_offline_search
from foretell.server.unimplemented import refuse_unimplemented
from foretell.settings.options import Options

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ECHOED = {"instructions", "temperature", "top_p", "text", "metadata"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}
_LOGPROBS = "message.output_text.logprobs"
_REASONING_NEUTRALS = {"context": ("auto",), "mode": ("standard",)}


class Reasoning(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None


class ResponsesBody(Body):
    input: str | Many[Json]
    instructions: str | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Reasoning = Reasoning()
    include: Many[str] | None = None
    metadata: Json | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools or ())

    def options(self) -> Options:
        refuse_unimplemented(self.text or {}, {"verbosity": ("medium",)}, "text.")
        refuse_unimplemented(self.reasoning.model_extra or {}, _REASONING_NEUTRALS, "reasoning.")
        if _LOGPROBS in (self.include or ()):
            raise ForetellError(f"include cannot hold {_LOGPROBS}; /v1/chat/completions has them")
        return with_effort(super().options(), self.reasoning.effort) | {
            "tools": self.toolbox.functions,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def warnings(self) -> dict[str, str]:
        if any(map(is_offline_search, self.tools or ())):
            return {"web_search": "this server has no copy of the web, so it could find nothing"}
        return {}

    def turns(self) -> list[Json]:
        if stateful := [name for name in _STATEFUL if (self.model_extra or {}).get(name)]:
            raise ForetellError(f"this server stores nothing, so it takes no {stateful[0]}")
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(turns, item, self.toolbox)
        if not turns:
            raise ForetellError("input is empty")
        return turns

    def _own_format(self) -> Json | None:
        given = (self.text or {}).get("format")
        if not isinstance(given, dict | None):
            raise checks.refusal("text.format", "an object", given)
        return given


def _add(turns: list[Json], item: Json, toolbox: Toolbox) -> None:
    """The items of one of the model's turns become one message."""

    def own_turn(*later_keys: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, later_keys)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    match {"type": "message", **item}:
        case {"type": "message", "role": "assistant", "content": content}:
            own_turn("content")["content"] = content
        case {"type": "message", "role": role, "content": content}:
            turns.append({"role": role, "content": content})
        case {"type": "reasoning"}:
            text = item.get("content") or item.get("summary")
            own_turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        case {"type": "function_call", "call_id": call_id, "name": str(name)}:
            name = toolbox.name_of(Address(item.get("namespace"), name))
            call = {"id": call_id, "function": item | {"name": name}}
            own_turn().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            turns.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case other:
            expected = "a whole message, reasoning, function_call or function_call_output"
            raise checks.refusal("each item of input", expected, other["type"])


class ResponsesReply(BlocksReply):
    def __init__(self, serving: Serving, request: Request, body: ResponsesBody) -> None:
        super().__init__(serving, request)
        self._numbers = count()
        self._toolbox = body.toolbox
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
            name = self._toolbox.address_of(block.name).name
            yield self._event(
                "function_call_arguments.done", **place, name=name, arguments=block.text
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

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            namespace, name = self._toolbox.address_of(block.name)
            call = {"call_id": block.id, "name": name, "arguments": block.text}
            place = {"namespace": namespace} if namespace else {}
            return {"type": "function_call", **item, **call, **place}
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
    return ResponsesReply(serving, serving.read(body.turns(), serving.options(body), body), body)
