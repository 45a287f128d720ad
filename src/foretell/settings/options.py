"""The keyword options of one request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from foretell.settings.drafts import Draft


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `generate_many`."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    trace: bool
    chat_template_kwargs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | type[Any] | None
    prediction: str | None
    verify: Literal["match", "rejection"]
    draft: Draft
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    think: bool | int | None
    continue_final_message: bool


def for_any_prompt(options: Options) -> Options:
    """Without what only a chat can obey, so that the rest can be checked before there is one."""
    return options | {"think": None, "chat_template_kwargs": {}}
