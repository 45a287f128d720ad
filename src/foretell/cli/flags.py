"""The flags that several commands share. They mirror the Python names."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from typer import Option

from foretell.backends.machine import default_threads
from foretell.cli.terminal import note
from foretell.cluster.session import Cluster
from foretell.core.errors import ForetellError, explained
from foretell.prompts.columns import Columns
from foretell.prompts.files import FORMATS, read_text
from foretell.prompts.rows import Row, ToPrompt, as_prompt
from foretell.prompts.schema_files import read_schema
from foretell.runtime.catalog import complete
from foretell.runtime.downloads import automatic_draft
from foretell.runtime.engine import Engine
from foretell.runtime.loaded import LoadedModel
from foretell.settings.declaration import declared
from foretell.settings.drafts import Draft, DraftModel, Lookup
from foretell.settings.options import Options, checked, merged
from foretell.settings.spec import EngineConfig, ModelSpec
from foretell.text.response_format import schema_format
from foretell.text.tokenizer import Tokenizer

_HELP = {name: each.help for name, each in (declared(DraftModel) | declared(Lookup)).items()}
FOR_ONE_MODEL = ("adapter", "revision", "chat_template")  # fields of a spec
FOR_ANY_MODEL = ("auto", "none", "lookup")  # values of --draft
DRAFT_HELP = "auto, none, lookup, self, a hub id or a folder; a+b merges."
DraftFlag = Annotated[str, Option(help=DRAFT_HELP)]
MaxBatchFlag = Annotated[int, Option(min=1, max=1024, help="Requests in one pass.")]
PROMPTS_HELP = "A .txt, .jsonl, .json, .csv, .tsv or .parquet file; - is standard input."
_FORMAT_HELP = f"{', '.join(FORMATS)}. By default the suffix says."
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def completed(name: str) -> str:
    """A unique part of a listed model's name stands for it."""
    if (whole := complete(name)) != name:
        note(f"Using {whole}")
    return whole


@dataclass(frozen=True)
class DraftFlags:
    heading: ClassVar = "Drafting"

    draft_adapter: Annotated[str | None, Option(help="A PEFT LoRA for the draft.")] = None
    draft_weights: Annotated[str | None, Option(help="As --weights; int8 if native.")] = None
    draft_exit_layer: Annotated[int | None, Option(help=_HELP["exit_layer"])] = None
    draft_skip_layers: Annotated[str | None, Option(help="Such as 3,5,7; from 0.")] = None
    draft_backend: Annotated[str | None, Option(help="As --backend.")] = None
    draft_device: Annotated[str | None, Option(help="As --device.")] = None
    gamma: Annotated[int | None, Option(help=_HELP["gamma"])] = None
    confidence: Annotated[float | None, Option(help=_HELP["confidence"])] = None
    lookup_ngram: Annotated[int | None, Option(help=_HELP["ngram"])] = None
    lookup_length: Annotated[int | None, Option(help=_HELP["length"])] = None

    def parse(self, texts: list[str], spec: ModelSpec) -> list[Draft]:
        """A draft for each value of --draft. A flag that none of them would use is refused."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        lookup = {k.removeprefix("lookup_"): v for k, v in given.items() if "lookup_" in k}
        model = {k.removeprefix("draft_"): v for k, v in given.items() if "lookup_" not in k}
        if "skip_layers" in model:
            with explained("--draft-skip-layers takes numbers such as 3,5,7"):
                model["skip_layers"] = [int(layer) for layer in model["skip_layers"].split(",")]

        def parts(name: str) -> list[Any]:
            if name == "auto" and given:  # then it is only the drafters that the flags are for
                native = model.keys() <= {"gamma", "confidence", "weights"}
                sibling = automatic_draft(spec, native=native) if model else None
                return (parts(sibling) if sibling else []) + (parts("lookup") if lookup else [])
            if name == "lookup":
                return [Lookup(**lookup)]
            return [name if name in ("auto", "none") else DraftModel(name, **model)]

        names = [[text] if os.path.isdir(text) else text.split("+") for text in texts]
        drafts = [[part for name in each for part in parts(name)] for each in names]
        for settings, kind, what in ((model, DraftModel, "a model"), (lookup, Lookup, "lookup")):
            if settings and not any(isinstance(part, kind) for each in drafts for part in each):
                raise ForetellError(f"{next(iter(settings))} needs --draft to name {what}")
        return list(drafts)


@dataclass(frozen=True)
class ModelFlags:
    heading: ClassVar = "The model"

    spec: ModelSpec
    config: EngineConfig
    drafting: DraftFlags

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec", replace(self.spec, model=completed(self.spec.model)))

    def loader(self, draft: str, **config: Any) -> Callable[[], LoadedModel]:
        """It loads into an engine of its own, here or on a replica. `config` adds to the flags."""
        spec = replace(self.spec, draft=self.drafting.parse([draft], self.spec)[0])
        settings = replace(self.config, **config)
        return lambda: Engine(settings).load(spec)


@dataclass(frozen=True)
class DiskFlags:
    heading: ClassVar = "Prompts on disk"

    disk_cache: Annotated[
        Literal["prefix", "all", "off"],
        Option(help="prefix keeps system prompts and tools; all keeps conversations too."),
    ] = "prefix"
    disk_cache_size: Annotated[str, Option(help="For all models.")] = str(
        EngineConfig.disk_cache_size
    )

    @property
    def config(self) -> dict[str, Any]:
        return asdict(self) | ({"disk_cache": False} if self.disk_cache == "off" else {})


@dataclass(frozen=True)
class PromptFlags:
    heading: ClassVar = "The prompt"

    system: Annotated[str | None, Option(help="A system prompt.")] = None
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False

    def for_tokenizer(self, tokenizer: Tokenizer) -> ToPrompt:
        raw = self.raw or not tokenizer.has_chat_template
        if raw and self.system is not None:
            raise ForetellError("--system needs a chat template, and this prompt is run raw")
        if raw and not self.raw:
            note(f"{tokenizer.name} has no chat template, so prompts are run raw")
        return functools.partial(as_prompt, raw=raw, system=self.system)


@dataclass(frozen=True)
class FileFlags:
    heading: ClassVar = "The file of prompts"

    format: Annotated[str | None, Option(help=_FORMAT_HELP)] = None
    column: Annotated[str | None, Option(help="The column that holds the prompts.")] = None
    template: Annotated[str | None, Option(help='Such as "Classify: {text}".')] = None

    def columns(self, keep: Sequence[str] = ()) -> Columns:
        return Columns(self.column, self.template, tuple(keep))


@dataclass(frozen=True)
class SamplingFlags:
    heading: ClassVar = "Sampling"

    settings: Options
    schema: Annotated[Path | None, Option(help="A JSON Schema file that the answer obeys.")] = None
    prediction: Annotated[Path | None, Option(help="A file that the answer will resemble.")] = None
    think_tokens: Annotated[int | None, Option(min=0, help="The most tokens of reasoning.")] = None

    def options(self) -> Options:
        options = merged({}, self.settings)
        if self.think_tokens is not None:
            options["think"] = options.get("think") is not False and self.think_tokens
        if self.schema:
            if "response_format" in options:
                raise ForetellError("give --schema or --response-format, not both")
            options["response_format"] = schema_format(read_schema(self.schema))
        if self.prediction:
            options["prediction"] = read_text(self.prediction)
        checked(options)  # before the wait for a model
        return options


def check_flags_reach(row: Row, prompting: PromptFlags, options: Options) -> None:
    """Refuses a flag that a row of this shape could not obey."""
    if row.error and not row.request:
        return
    is_text = not row.request.is_chat if row.request else isinstance(row.content, str)
    if prompting.raw and not is_text:
        raise ForetellError(f"--raw continues a text, and line {row.line} is a chat")
    template_flags = {
        "--system": prompting.system is not None,
        "--think": options.get("think"),
        "--chat-template-kwargs": options.get("chat_template_kwargs"),
    }
    is_raw = is_text if row.request else prompting.raw
    if is_raw and (flag := next(filter(template_flags.get, template_flags), None)):
        raise ForetellError(f"{flag} needs a chat template, and line {row.line} is run raw")


@dataclass(frozen=True)
class RayFlags:
    heading: ClassVar = "Ray"

    ray: Annotated[str | None, Option(help="A running Ray cluster: its address, or auto.")] = None
    replicas: Annotated[int, Option(min=1, help="Copies of the model on that cluster.")] = 1

    def place(self, target: ModelFlags) -> tuple[Cluster | None, ModelFlags]:
        """A replica reserves a core for each thread, and by default has as many as this machine."""
        if self.ray is None:
            if self.replicas > 1:
                raise ForetellError("--replicas needs --ray")
            return None, target
        threads, gpus = target.config.threads or default_threads(), "cuda" in target.spec.device
        placed = replace(target, config=replace(target.config, threads=threads))
        return Cluster(self.ray, self.replicas, threads, int(gpus)), placed


@dataclass(frozen=True)
class DisplayFlags:
    heading: ClassVar = "Display"

    trace: Annotated[bool, Option("--trace", help="List each round's guesses.")] = False
    color: Annotated[bool, Option("--color", help="Tint the text by its source.")] = False
