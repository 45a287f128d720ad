"""What the bodies of all the routes that generate have in common."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from foretell.core.errors import ForetellError
from foretell.core.sampling import Sampling
from foretell.server.encoding import Json
from foretell.server.settings import MOST_STOP_CHARACTERS, MOST_STOPS
from foretell.server.unimplemented import NEUTRALS, Neutrals, refuse_unimplemented
from foretell.settings.declaration import Place, declared
from foretell.settings.options import Options
from foretell.text.response_format import schema_format

_Item = TypeVar("_Item")

# Validation stops at the first bad item: a list of a million would make as many errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=MOST_STOP_CHARACTERS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ALIASES = {
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "json_schema": "guided_json",
    "grammar": "guided_grammar",
}
_TEXT_CONSTRAINTS = ("regex", "choice", "grammar")
_STRUCTURE_NEUTRALS: Neutrals = {
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
}


def canonical(fields: Json) -> Json:
    """A body without its nulls, and with one name for each setting."""
    given = {name: value for name, value in fields.items() if value is not None}
    for alias, name in _ALIASES.items():
        if (value := given.pop(alias, None)) in (None, "", []):
            continue
        if given.get(name) not in (None, "", [], value):
            raise ForetellError(f"{name} and {alias} are one setting, but have different values")
        given[name] = value
    return given


class Named(BaseModel):
    model: str | None = None

    def scope(self, credentials: Sequence[str]) -> bytes:
        """Requests share caches only if it is equal. A digest, so that they hold no key."""
        identity = json.dumps([credentials, self._labels()], sort_keys=True)
        return hashlib.sha256(identity.encode()).digest()

    def warnings(self) -> dict[str, str]:
        """By the name of the field. None may be of something that changes the answer."""
        return {}

    def _labels(self) -> list[object]:
        """By which clients with one credential tell themselves apart."""
        names = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
        return [(self.model_extra or {}).get(name) for name in names]


# Only their types are checked here, since clients switch some off with values out of range.
_PLAIN_FIELDS: dict[str, Any] = {
    name: (setting.kind | None, Field(None, description=setting.help))
    for name, setting in declared(Options, Place.BODY).items()
    if setting.kind
}
if TYPE_CHECKING:
    _Plain = Named
else:
    _Plain = create_model("Plain", __base__=Named, **_PLAIN_FIELDS)


class Body(_Plain):
    """Of other fields, those that are known to change the answer are refused."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    max_completion_tokens: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MOST_STOPS)] | None = None
    draft: Literal["auto", "none"] = "auto"  # never a name: a request cannot load anything
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    chat_template_kwargs: Json | None = None
    response_format: Json | None = None
    # Constraints, under vLLM's and llama.cpp's names.
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, fields: Any) -> Any:
        return canonical(fields) if isinstance(fields, dict) else fields

    @model_validator(mode="after")
    def _implemented(self) -> Self:
        refuse_unimplemented(self.model_extra or {}, self._neutrals())
        refuse_unimplemented(
            self.structured_outputs or {}, _STRUCTURE_NEUTRALS, "structured_outputs."
        )
        return self

    def options(self) -> Options:
        names = declared(Options, Place.BODY)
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

    def windowed(self, sampling: Sampling, context: int) -> Sampling:
        """As in llama.cpp, penalties count `repeat_last_n` tokens: all for -1, and none for 0."""
        last = self.repeat_last_n
        if last is None:
            return sampling
        if last == 0:
            return replace(sampling, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
        return replace(sampling, penalty_window=context if last == -1 else min(last, context))

    def _neutrals(self) -> Neutrals:
        return NEUTRALS

    def _own_format(self) -> Json | None:
        """The response format that the route's own field asks for, if it has another."""
        return None

    def _constraint(self) -> Json | None:
        formats = [
            *_guided(
                {kind: getattr(self, f"guided_{kind}") for kind in ("json", *_TEXT_CONSTRAINTS)}
            ),
            *_guided(self.structured_outputs or {}),
        ]
        for given in (self.response_format, self._own_format()):
            match given:
                case {"type": "json_schema", "schema": schema}:
                    formats.append(schema_format(schema))
                case {"type": "json_object", "schema": schema} if schema:  # llama.cpp's
                    formats.append(schema_format(schema))
                case dict() if given and given.get("type") != "text":
                    formats.append(given)
        if any(each != formats[0] for each in formats):
            raise ForetellError(
                "a request takes one constraint: a schema, regex, choice or grammar"
            )
        return formats[0] if formats else None


def _guided(given: Json) -> list[Json]:
    formats = [{"type": kind, kind: given[kind]} for kind in _TEXT_CONSTRAINTS if given.get(kind)]
    formats += [schema_format(given["json"])] if given.get("json") is not None else []
    return formats + ([{"type": "json_object"}] if given.get("json_object") else [])


def with_effort(options: Options, effort: Effort | None) -> Options:
    """The template is given the level, and any but the least two switches reasoning on."""
    if effort is None:
        return options
    variables = {"reasoning_effort": effort, **(options.get("chat_template_kwargs") or {})}
    think = effort not in ("none", "minimal")
    return options | {"think": think, "chat_template_kwargs": variables}
