"""The settings of one request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, cast

from foretell.core.errors import explained
from foretell.settings.declaration import Place, Setting, declared
from foretell.settings.drafts import Draft

_COLUMN, _FLAG, _PYTHON = Place.COLUMN, Place.FLAG, Place.NONE


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `generate_many`.

    A number that `Sampling` has under the same name goes there. If it is not given, the model's
    generation config comes before its default.
    """

    max_tokens: Annotated[int | None, Setting("The most new tokens.", 1)]
    temperature: Annotated[float | None, Setting("0 is greedy.", 0, 100, default=0)]
    top_k: Annotated[int | None, Setting("0 keeps every token.", default=0)]
    top_p: Annotated[float | None, Setting("Keep this much of the probability.", 0, 1, default=1)]
    min_p: Annotated[float | None, Setting("Drop tokens this far below the best.", 0, 1, default=0)]
    seed: Annotated[int | None, Setting("The same seed gives the same text.", -(2**63), 2**64 - 1)]
    stop: Annotated[Sequence[str] | str | None, Setting("Stop before this text; repeatable.")]
    repetition_penalty: Annotated[
        float | None, Setting("Divides the logits of tokens seen before.", 0.01, 100, default=1)
    ]
    presence_penalty: Annotated[
        float | None, Setting("Lowers each token that the output has.", -2, 2, default=0)
    ]
    frequency_penalty: Annotated[
        float | None, Setting("Lowers it for each time that it came.", -2, 2, default=0)
    ]
    logit_bias: Annotated[Mapping[int, float] | None, Setting('JSON, such as {"42": -5}.')]
    ignore_eos: Annotated[bool, Setting("Go on past end tokens.", places=_FLAG | Place.BODY)]
    logprobs: Annotated[bool, Setting("Give each token's log-probability.", places=_PYTHON)]
    top_logprobs: Annotated[
        int, Setting("Alternatives to give.", 0, 100, default=0, places=_PYTHON)
    ]
    trace: Annotated[bool, Setting("Record every round's guesses.", places=_PYTHON)]
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Setting("JSON for the template.")]
    response_format: Annotated[Mapping[str, Any] | Any, Setting("JSON, as in the OpenAI API.")]
    prediction: Annotated[str | None, Setting("What the answer will resemble.", places=_PYTHON)]
    verify: Annotated[
        Literal["match", "rejection"], Setting("Accept by", default="match", places=_FLAG)
    ]
    draft: Annotated[Draft, Setting("Drafters for this request alone.", places=_PYTHON)]
    tools: Annotated[
        Sequence[Mapping[str, Any] | Callable[..., Any]] | None,
        Setting("Functions that the model may call.", places=_COLUMN),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None, Setting("Which to call.", places=_COLUMN)
    ]
    parallel_tool_calls: Annotated[bool | None, Setting("Allow several calls.", places=_COLUMN)]
    think: Annotated[
        bool | int | None, Setting("Reason first. By default the template decides.", places=_FLAG)
    ]
    continue_final_message: Annotated[bool, Setting("Go on with the last turn.", places=_PYTHON)]


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, each within its declared type and range."""
    settings = declared(Options)
    if unknown := options.keys() - settings.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {k: settings[k].check(k, value) for k, value in options.items() if value is not None}


def for_any_prompt(options: Options) -> Options:
    """Without what only a chat can obey, so that the rest can be checked before there is one."""
    return options | {"think": None, "chat_template_kwargs": {}}


def merged(defaults: Options, own: Mapping[str, Any]) -> Options:
    """With `own` as JSON holds them. Each of the template's variables counts as a setting."""
    options = {**defaults, **own}
    variables = defaults.get("chat_template_kwargs"), own.get("chat_template_kwargs")
    if isinstance(variables[0], dict) and isinstance(variables[1], dict):
        options["chat_template_kwargs"] = variables[0] | variables[1]
    if isinstance(bias := own.get("logit_bias"), dict):
        with explained("the keys of logit_bias must be token ids"):  # which JSON holds as text
            options["logit_bias"] = {int(token): amount for token, amount in bias.items()}
    return cast(Options, options)
