"""What to load, and the engine that it is loaded into."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.settings.declaration import Setting, check_fields
from foretell.settings.drafts import Backend, Device, Draft, Location, Weights, parts_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class ModelSpec:
    """A target and its drafters. Making one checks it, and reads no file."""

    model: Annotated[str | Any, Setting("A hub id, a folder or a GGUF file.")] = DEFAULT_MODEL
    _: KW_ONLY
    draft: Draft = "auto"
    adapter: Annotated[Location | None, Setting("A PEFT LoRA for the target.")] = None
    weights: Weights = None
    backend: Backend = "auto"
    device: Device = "auto"
    revision: Annotated[str | None, Setting("A branch, tag or commit on the hub.")] = None
    max_context: Annotated[int | None, Setting("Tokens of prompt and answer.", 2)] = None
    compile: Annotated[bool | None, Setting("Compile the pass, on the torch back end.")] = None
    tokenizer: Any = None
    chat_template: Annotated[Location | None, Setting("A Jinja file, for a broken one.")] = None
    cache: Annotated[
        str | None, Setting("Hold keys and values as", choices=("f32", "f16", "int8"))
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.compile and self.backend == "native":
            raise ForetellError("compile is for the torch back end; the native one needs none")
        object.__setattr__(self, "backend", "torch" if self.compile else self.backend)
        object.__setattr__(self, "draft", parts_of(self.draft))


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What all the models of one engine share."""

    threads: Annotated[int | None, Setting("One for each core by default.", 1, 1024)] = None
    cache_memory: Annotated[str | int | None, Setting("For keys and values, such as 4GB.")] = None
    max_batch: int = 16  # requests in one pass
    prefix_bytes: int | None = None  # of finished sequences, for each model, besides the budget
    across_requests: bool = True  # reuse prefixes and earlier outputs
    late_drafts: bool = False  # an automatic draft model loads while the target already answers
    disk_cache: Literal["prefix", "all", False] = False  # what of a prompt outlasts the process
    disk_cache_size: str | int = "10GB"

    def __post_init__(self) -> None:
        check_fields(self)
        if self.cache_memory is not None:
            checks.size("cache_memory", self.cache_memory)
        if self.disk_cache not in ("prefix", "all", False):
            raise checks.refusal("disk_cache", '"prefix", "all" or False', self.disk_cache)
        checks.size("disk_cache_size", self.disk_cache_size)
