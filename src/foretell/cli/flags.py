"""The flags that several commands share. They mirror the Python names."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, cast

from typer import Option

from foretell.api import DEFAULT_MODEL
from foretell.architectures.loading import find_model
from foretell.backends.machine import default_threads
from foretell.checkpoints.folder import Folder
from foretell.cli.terminal import note
from foretell.cluster.session import Cluster
from foretell.core.errors import ForetellError, explained
from foretell.prompts.columns import Columns
from foretell.prompts.files import FORMATS, read_text
from foretell.prompts.rows import Row, ToPrompt, as_prompt
from foretell.prompts.schema_files import read_schema
from foretell.runtime.downloads import automatic_draft
from foretell.runtime.models import load_models
from foretell.runtime.runtime import EngineConfig, Runtime
from foretell.server.bodies import schema_format
from foretell.settings.drafts import Draft, DraftModel, Lookup
from foretell.settings.options import Options
from foretell.text.tokenizer import Tokenizer

DRAFT_HELP = "auto, none, lookup, self, a hub id or a folder; a+b merges."
DraftFlag = Annotated[str, Option(help=DRAFT_HELP)]
MaxBatchFlag = Annotated[int, Option(min=1, max=1024, help="Requests in one pass.")]
ThinkFlag = Annotated[bool | None, Option(help="Reason first. By default the template decides.")]
PROMPTS_HELP = "A .txt, .jsonl, .json, .csv, .tsv or .parquet file; - is standard input."
_FORMAT_HELP = f"{', '.join(FORMATS)}. By default the suffix says."
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class ModelFlags:
    heading: ClassVar = "The model"

    model: Annotated[str, Option("--model", "-m", help="A hub id, a folder or a GGUF file.")] = (
        DEFAULT_MODEL
    )
    adapter: Annotated[str | None, Option(help="A PEFT LoRA for the target.")] = None
    weights: Annotated[str | None, Option(help="f32, bf16, f16, int8, int4 or q4.")] = None
    backend: Annotated[str, Option(help="auto, native or torch.")] = "auto"
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto"
    threads: Annotated[int | None, Option(help="One for each core by default.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    max_context: Annotated[int | None, Option(min=2, help="Tokens of prompt and answer.")] = None
    compile: Annotated[bool | None, Option(help="Compile the pass, on the torch back end.")] = None
    cache_memory: Annotated[str | None, Option(help="For keys and values, such as 4GB.")] = None
    cache: Annotated[str | None, Option(help="Their format: f16, f32 or int8.")] = None

    def load(self, draft: Draft, config: EngineConfig | None = None) -> Runtime:
        settings = asdict(self)
        config = replace(config or EngineConfig(), cache_memory=settings.pop("cache_memory"))
        return Runtime(load_models(**settings), draft, self.max_context, config)

    def by_content(self) -> "ModelFlags":
        """For a fingerprint: with digests in place of the names."""
        adapter = self.adapter and Folder.find(self.adapter).digest()
        model = find_model(self.model, self.revision).digest()
        return replace(self, model=model, adapter=adapter, revision=None)


@dataclass(frozen=True)
class DraftFlags:
    heading: ClassVar = "Drafting"

    draft_adapter: Annotated[str | None, Option(help="A PEFT LoRA for the draft.")] = None
    draft_weights: Annotated[str | None, Option(help="As --weights; int8 if native.")] = None
    draft_exit_layer: Annotated[int | None, Option(help="Run the draft's first N layers.")] = None
    draft_skip_layers: Annotated[str | None, Option(help="Such as 3,5,7; from 0.")] = None
    draft_backend: Annotated[str | None, Option(help="As --backend.")] = None
    draft_device: Annotated[str | None, Option(help="As --device.")] = None
    gamma: Annotated[int | None, Option(help="Draft a chain of this length.")] = None
    confidence: Annotated[float | None, Option(help="End a chain below this probability.")] = None
    lookup_ngram: Annotated[int | None, Option(help="Tokens that lookup must match.")] = None
    lookup_length: Annotated[int | None, Option(help="Tokens that lookup copies.")] = None

    def parse(self, texts: list[str], target: ModelFlags) -> list[Draft]:
        """A draft for each value of --draft. A flag that none of them would use is refused."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        lookup = {k.removeprefix("lookup_"): v for k, v in given.items() if "lookup_" in k}
        model = {k.removeprefix("draft_"): v for k, v in given.items() if "lookup_" not in k}
        if "skip_layers" in model:
            with explained("--draft-skip-layers takes numbers such as 3,5,7"):
                model["skip_layers"] = [int(layer) for layer in model["skip_layers"].split(",")]

        def parts(name: str) -> list[Any]:
            if name == "auto" and given:  # then it is only the drafters that the flags are for
                heads = (
                    model.keys() <= {"gamma", "confidence", "weights"} and target.backend != "torch"
                )
                sibling = (
                    automatic_draft(target.model, target.revision, heads=heads) if model else None
                )
                return (parts(sibling) if sibling else []) + (parts("lookup") if lookup else [])
            if name == "lookup":
                return [Lookup(**lookup)]
            return [name if name in ("auto", "none") else DraftModel(name, **model)]

        names = [[text] if os.path.isdir(text) else text.split("+") for text in texts]
        drafts = [[part for name in each for part in parts(name)] for each in names]
        for settings, kind, what in ((model, DraftModel, "a model"), (lookup, Lookup, "lookup")):
            if settings and not any(isinstance(part, kind) for each in drafts for part in each):
                raise ForetellError(f"{next(iter(settings))} needs --draft to name {what}")
        return ["auto" if draft == ["auto"] else draft for draft in drafts]


@dataclass(frozen=True)
class PromptFlags:
    heading: ClassVar = "The prompt"

    system: Annotated[str | None, Option(help="A system prompt.")] = None
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False

    def for_model(self, runtime: Runtime) -> ToPrompt:
        return self.for_tokenizer(runtime.requests.tokenizer)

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

    max_tokens: Annotated[int | None, Option(help="The most new tokens.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="0 keeps every token.")] = None
    top_p: Annotated[float | None, Option(help="Keep this much of the probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens this far below the best.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None
    stop: Annotated[list[str] | None, Option(help="Stop before this text; repeatable.")] = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[str | None, Option(help='JSON, such as {"42": -5}.')] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False
    chat_template_kwargs: Annotated[str | None, Option(help="JSON for the template.")] = None
    response_format: Annotated[str | None, Option(help="JSON, as in the OpenAI API.")] = None
    schema: Annotated[Path | None, Option(help="A JSON Schema file that the answer obeys.")] = None
    prediction: Annotated[Path | None, Option(help="A file that the answer will resemble.")] = None
    verify: Annotated[str, Option(help="match or rejection.")] = "match"
    think: ThinkFlag = None
    think_tokens: Annotated[int | None, Option(min=0, help="The most tokens of reasoning.")] = None

    def options(self) -> Options:
        options = {name: value for name, value in asdict(self).items() if value is not None}
        if "think_tokens" in options:
            options["think"] = self.think is not False and options["think_tokens"]
            del options["think_tokens"]
        if self.logit_bias:
            with explained("--logit-bias takes a JSON object from token ids to numbers"):
                options["logit_bias"] = {int(k): v for k, v in json.loads(self.logit_bias).items()}
        for name in options.keys() & {"chat_template_kwargs", "response_format"}:
            with explained(f"--{name.replace('_', '-')} takes a JSON object"):
                options[name] = json.loads(options[name])
        if options.pop("schema", None) and self.schema:
            if self.response_format:
                raise ForetellError("give --schema or --response-format, not both")
            options["response_format"] = schema_format(read_schema(self.schema))
        if self.prediction:
            options["prediction"] = read_text(self.prediction)
        return cast(Options, options)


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


def deciding(target: ModelFlags, prompting: PromptFlags, options: Options) -> list[object]:
    """All that decides a job's text besides its rows, for its fingerprint.

    Sampling settings count only where given, so that a flag added in a later release changes none.
    """
    keys = (
        "model",
        "adapter",
        "weights",
        "revision",
        "max_context",
        *["cache"] * bool(target.cache),
    )
    unset = SamplingFlags().options()
    return [
        {key: getattr(target, key) for key in keys},
        prompting.system,
        prompting.raw,
        {key: value for key, value in options.items() if value != unset.get(key)},
    ]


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
        threads = default_threads() if target.threads is None else target.threads
        cluster = Cluster(self.ray, self.replicas, threads, int(target.device.startswith("cuda")))
        return cluster, replace(target, threads=threads)


@dataclass(frozen=True)
class DisplayFlags:
    heading: ClassVar = "Display"

    trace: Annotated[bool, Option("--trace", help="List each round's guesses.")] = False
    color: Annotated[bool, Option("--color", help="Tint the text by its source.")] = False
