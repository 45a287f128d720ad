"""A request's body into the choices that answer it. It tokenizes: run it off the event loop."""

from dataclasses import replace
from typing import Any

from foretell.api.runtime import Runtime
from foretell.core.errors import ForetellError
from foretell.server.choices import ChatChoice, Choice, TextChoice
from foretell.server.schemas import ChatBody, CompletionBody, Tool
from foretell.server.settings import MOST_CHOICES
from foretell.server.tools import OPEN, CallParser, forced_call_format, takes_tools


def plan_chat(runtime: Runtime, body: ChatBody) -> list[Choice]:
    reader, options = runtime.reader, body.options()
    variables: dict[str, Any] = dict(body.chat_template_kwargs or {})
    if "chat_template" in variables:
        raise ForetellError("chat_template_kwargs cannot replace the chat template")
    tools = body.tools if body.tools and body.tool_choice != "none" else []
    if tools:
        if not takes_tools(reader.tokenizer.inner.chat_template):
            raise ForetellError("this model's chat template takes no tools")
        variables["tools"] = [tool.model_dump(exclude_none=True) for tool in tools]
    messages = [message.for_template() for message in body.messages]
    options.update({"logprobs": bool(body.logprobs), "top_logprobs": body.top_logprobs or 0})
    options["chat_template_kwargs"] = variables

    chosen = body.tool_choice if isinstance(body.tool_choice, Tool) else None
    forced = chosen is not None or body.tool_choice == "required"
    if forced:  # the answer is begun for the model, and a grammar sees to the rest
        options["response_format"] = forced_call_format(tools, chosen)
    request = reader.read(messages, options, begun=OPEN + "\n" if forced else "")
    return [
        ChatChoice(
            index,
            runtime.job_for(replace(request, choice=index), options),
            reader,
            CallParser(opened=forced) if tools else None,
        )
        for index in range(body.n or 1)
    ]


def plan_completion(runtime: Runtime, body: CompletionBody) -> list[Choice]:
    reader, options, prompts = runtime.reader, body.options(), body.prompts()
    if len(prompts) * (body.n or 1) > MOST_CHOICES:
        raise ForetellError(f"n times the number of prompts must be at most {MOST_CHOICES}")
    options.update({"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0})
    echo_only = bool(body.echo) and options.get("max_tokens") == 0
    if echo_only:
        options["max_tokens"] = 1
    choices: list[Choice] = []
    for prompt in prompts:
        request = reader.read(prompt, options)
        echo = None
        if body.echo:
            echo = (
                prompt if isinstance(prompt, str) else reader.tokenizer.decode(prompt, special=True)
            )
        # Only the first choice scores the prompt. Prompts are read in order, so it is done first.
        first = replace(request, score_prompt=bool(body.echo) and request.logprobs)
        others = (replace(request, choice=choice) for choice in range(1, body.n or 1))
        jobs = [runtime.job_for(each, options) for each in (first, *others)]
        scores = jobs[0].generation.prompt_scores
        for job in jobs:
            choices.append(TextChoice(len(choices), job, reader, echo, scores, echo_only=echo_only))
    return choices
