"""/v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from foretell.core.results import Piece, Result
from foretell.engine.request import Request
from foretell.server.bodies import Effort, Many, with_effort
from foretell.server.choices import (
    Choice,
    ChoicesBody,
    ChoicesReply,
    TopCount,
    is_finished_call,
    scores_of,
)
from foretell.server.encoding import Json
from foretell.server.replies import Serving
from foretell.settings.options import Options


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[Json] | None = None


class ChatBody(ChoicesBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Many[Json] | None = None  # the older form of tools, with the next
    function_call: str | Json | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    show_drafting: bool | None = None  # progress, times, and who guessed each token

    def turns(self) -> list[Json]:
        return [dict(message) for message in self.messages]

    def options(self) -> Options:
        options = with_effort(super().options(), self.reasoning_effort) | {
            "logprobs": bool(self.logprobs),
            "top_logprobs": self.top_logprobs or 0,
            "tools": [*(self.tools or ()), *(self.functions or ())],
            "tool_choice": self.tool_choice or self.function_call,
            "parallel_tool_calls": False if self.is_legacy else self.parallel_tool_calls,
            "continue_final_message": bool(self.continue_final_message),
            "trace": bool(self.show_drafting),
        }
        if self.add_generation_prompt is False:
            variables = options.get("chat_template_kwargs") or {}
            options["chat_template_kwargs"] = {"add_generation_prompt": False, **variables}
        return options

    @property
    def is_legacy(self) -> bool:
        return bool(self.functions and not self.tools)


class ChatChoice(Choice):
    def __init__(self, serving: Serving, request: Request, *, is_legacy: bool) -> None:
        super().__init__(serving, request)
        self._is_legacy = is_legacy
        self._role: Json = {"role": "assistant"}  # until it has been sent
        self._calls = 0

    def delta(self, piece: Piece) -> Json:
        delta: Json = self._role | {"content": piece.content}
        self._role = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if calls := self._call_deltas(piece):
            delta |= self._with_calls(calls)
        reason: str | None = piece.result.finish_reason if piece.result else None
        if piece.result and is_finished_call(piece.result):
            reason = "function_call" if self._is_legacy else "tool_calls"
        entries = (
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*t) for t in top.items()]}
            for token, (logprob, top) in zip(piece.tokens, scores_of(piece), strict=True)
        )
        logprobs = {"content": entries} if piece.logprobs else None
        choice: Json = {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
        if piece.round:
            choice["sources"] = [[each.text, each.source] for each in piece.round.emitted]
        return choice

    def body(self, deltas: Sequence[Json], result: Result) -> Json:
        message = dict(result.message)
        if calls := message.pop("tool_calls", None):
            message |= {"content": message["content"] or None, **self._with_calls(calls)}
        return {"message": message}

    def _with_calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}

    def _call_deltas(self, piece: Piece) -> list[Json]:
        calls: list[Json] = []
        for kind, text, call_id in piece.parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"index": self._calls, "id": call_id, "type": "function", "function": function}
                )
                self._calls += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return calls

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self.text_of(token),
            "logprob": logprob,
            "bytes": list(self.bytes_of(token)),
        }


class ShownReply(ChoicesReply):
    """For a request with `show_drafting`."""

    patience = 0.5

    def waiting(self) -> Json | None:
        progress = self.serving.exchange.progress
        return progress and self._head | {"choices": [], "progress": progress._asdict()}

    def extras(self) -> Json:
        times = {name: self.total(name) for name in ("prefill_seconds", "decode_seconds")}
        return super().extras() | {"timings": times}


def chat(serving: Serving, body: ChatBody) -> ChoicesReply:
    request = serving.read(body.turns(), serving.options(body), body)
    requests = (replace(request, choice=choice) for choice in range(body.n or 1))
    choices = [ChatChoice(serving, each, is_legacy=body.is_legacy) for each in requests]
    return (ShownReply if body.show_drafting else ChoicesReply)(
        serving, body, choices, is_chat=True
    )
