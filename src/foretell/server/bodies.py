"""What the bodies of all the routes that generate have in common."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from foretell.core.errors import ForetellError, explained
from foretell.server.encoding import Json
from foretell.server.settings import MOST_STOP_CHARACTERS, MOST_STOPS
from foretell.settings.options import Options

_Item = TypeVar("_Item")

# Validation stops at the first bad item: a list of a million would make as many errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MOST_STOP_CHARACTERS)]

# Fields of other servers that would change the answer, and the values at which they would not.
_UNIMPLEMENTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("best_of", "length_penalty", "tfs_z", "typical_p"), (1,)),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "min_tokens", "mirostat"), (0,)),
    **dict.fromkeys(("smoothing_factor", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "lora", "mcp_servers"), ([],)),
    **dict.fromkeys(("audio", "chat_template", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "web_search_options"), ()),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "top_n_sigma": (-1, 0),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Named(BaseModel):
    model: str | None = None


class Body(Named):
    """Other fields are ignored, with a warning for those that are known to matter."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    max_tokens: int | None = _either("max_tokens", "max_output_tokens", "n_predict")
    max_completion_tokens: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MOST_STOPS)] | None = _either(
        "stop", "stop_sequences"
    )
    draft: Literal["auto", "none"] = "auto"  # never a name: a request cannot load anything
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = _either("repetition_penalty", "repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: Json | None = None
    response_format: Json | None = None
    # Constraints, under vLLM's and llama.cpp's names.
    structured_outputs: Json | None = None
    guided_json: Json | str | None = _either("guided_json", "json_schema")
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = _either("guided_grammar", "grammar")

    def options(self) -> Options:
        names = (Body.model_fields.keys() & Options.__annotations__.keys()) - {"draft"}
        options = {name: value for name in names if (value := getattr(self, name)) is not None}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options["stop"] = [stop for stop in stops if stop]
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        for name, none in (("max_tokens", None), ("seed", None), ("top_k", 0)):
            if options.get(name) == -1:  # as llama.cpp's and vLLM's clients switch them off
                options[name] = none
        if self.draft == "none":
            options["draft"] = None
        if "chat_template" in (self.chat_template_kwargs or {}):
            raise ForetellError("chat_template_kwargs cannot replace the chat template")
        return cast(Options, options | {"response_format": self._constraint()})

    def warnings(self) -> dict[str, str]:
        given = self.model_extra or {}
        return {
            name: "not implemented, and ignored"
            for name, neutral in _UNIMPLEMENTED.items()
            if given.get(name) not in (None, *neutral)
        }

    def _constraint(self) -> Json | None:
        kinds = ("json", "regex", "choice", "grammar")
        given = {kind: getattr(self, f"guided_{kind}") for kind in kinds}
        given |= {"json_object": None, **(self.structured_outputs or {})}
        formats = [{"type": kind, kind: given[kind]} for kind in kinds[1:] if given[kind]]
        own = self.response_format or {"type": "text"}
        if own.get("type") == "json_object" and own.get("schema"):  # llama.cpp's
            own = schema_format(own["schema"])
        formats += [schema_format(given["json"])] if given["json"] is not None else []
        formats += [{"type": "json_object"}] if given["json_object"] else []
        formats += [own] if own.get("type") != "text" else []
        if len(formats) > 1:
            raise ForetellError(
                "a request takes one constraint: a schema, regex, choice or grammar"
            )
        return formats[0] if formats else None


def schema_format(schema: object) -> Json:
    with explained("the schema is not JSON"):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def with_effort(options: Options, effort: str | None) -> Options:
    """Any effort but the least switches reasoning on, and a template that knows levels gets it."""
    if effort is None:
        return options
    variables = {"reasoning_effort": effort} if effort in ("low", "medium", "high") else {}
    return options | {
        "think": effort not in ("none", "minimal"),
        "chat_template_kwargs": {**variables, **(options.get("chat_template_kwargs") or {})},
    }
