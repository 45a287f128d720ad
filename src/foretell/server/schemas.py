"""The requests. Fields that are not named here are ignored."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from foretell.api.options import Options
from foretell.server.settings import (
    MOST_CHOICES,
    MOST_STOP_CHARACTERS,
    MOST_STOPS,
    MOST_TOP_LOGPROBS,
)

_Item = TypeVar("_Item")

# Validation stops at the first bad item: a list of a million would make as many errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MOST_STOP_CHARACTERS)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


Content = str | Many[TextPart]


def text_of(content: Content | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: Content


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both routes take."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MOST_STOPS)] | None = None
    prediction: Prediction | None = None
    draft: Literal["auto", "none"] = "auto"  # never a name: a request cannot load anything
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    response_format: dict[str, Any] | None = None

    def options(self) -> Options:
        own = {"draft", "prediction", "stop"}
        same = (Body.model_fields.keys() & Options.__annotations__.keys()) - own
        options = {name: value for name in same if (value := getattr(self, name)) is not None}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options["stop"] = [stop for stop in stops if stop]
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.top_k == -1:  # as vLLM's clients switch it off
            options["top_k"] = 0
        if self.prediction:
            options["prediction"] = text_of(self.prediction.content)
        if self.draft == "none":
            options["draft"] = None
        return cast(Options, options)


class CompletionBody(Body):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    echo: bool | None = None
    logprobs: TopCount | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(str | list[int], self.prompt)]
        return cast(list[str | list[int]], self.prompt)


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        message["content"] = text_of(self.content)
        if self.role == "developer":
            message["role"] = "system"
        for call in message.get("tool_calls", ()):
            with suppress(ValueError, RecursionError):  # templates take arguments as an object
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[Many[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Many[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
