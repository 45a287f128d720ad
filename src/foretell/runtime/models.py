"""Names and settings into models, on the back end that suits each."""

import importlib.util
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foretell.architectures.head_families import holds_head
from foretell.architectures.loading import find_model
from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import return_freed_memory
from foretell.backends.native.head import NativeHead
from foretell.backends.native.model import NativeModel, Processor, new_processor
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.draft_record import DraftRecord
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.ollama import NO_MODELFILE
from foretell.checkpoints.heads import HeadCheckpoint, head_kind, refuse_head
from foretell.core import checks
from foretell.core.errors import ForetellError, UnsupportedModelError
from foretell.runtime.defaults import Defaults
from foretell.runtime.siblings import Candidate, candidates, published_head
from foretell.settings.drafts import (
    OWN_HEAD,
    QUANTIZED,
    DraftModel,
    Location,
    check_placement,
    name_of,
)
from foretell.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foretell.backends.torch.model import TorchModel

log = logging.getLogger("foretell")


@dataclass(frozen=True)
class Source:
    """A model that has been found but not loaded: a checkpoint, or an object of the user's."""

    name: str
    origin: Any
    tokenizer: Tokenizer
    adapter: Adapter | None = None

    @staticmethod
    def find(
        model: Any,
        tokenizer: Any = None,
        revision: str | None = None,
        adapter: Location | Adapter | None = None,
    ) -> "Source":
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = Tokenizer.load(find_model(tokenizer))
        elif tokenizer is not None:
            tokenizer = Tokenizer(name_of(model), tokenizer)
        if isinstance(model, str | os.PathLike):
            model = find_model(model, revision)
        name, found = name_of(model), find_adapter(adapter)
        if isinstance(model, Folder | GgufCheckpoint):
            if isinstance(model, Folder):
                refuse_head(model)
            checkpoint = Checkpoint(model) if isinstance(model, Folder) else model
            tuned = found.folder if found else None
            tokenizer = tokenizer or Tokenizer.load(model, checkpoint.config, tuned)
            return Source(name, checkpoint, tokenizer, found)
        if not hasattr(model, "config") or not hasattr(model, "forward"):
            raise checks.refusal("a model", "a hub id, a folder or a transformers model", model)
        if tokenizer is None:
            raise ForetellError(f"{name} is already loaded, so it needs tokenizer= as well")
        return Source(name, model, tokenizer, found)

    def has_same_tokens(self, other: "Source") -> bool:
        return other is self or self.tokenizer.has_same_tokens(other.tokenizer)

    def draft_candidates(self) -> list[Candidate]:
        return candidates(self.name, self.origin.config, self.tokenizer)

    def head_candidates(self) -> list[Candidate]:
        """Trained heads, which come before any draft model. They need the native back end."""
        own = [Candidate(OWN_HEAD, 0)] if holds_head(self.origin) else []
        return own + published_head(self.name)

    def defaults(self) -> Defaults:
        """Only what the authors of the model and of its adapter set."""
        if isinstance(self.origin, Checkpoint | GgufCheckpoint):
            settings = self.origin.generation
        else:
            config = getattr(self.origin, "generation_config", None)
            settings = config.to_diff_dict() if config else {}
        configs = (self.origin.config, self.origin.config.get_text_config())
        ends = [settings.get("eos_token_id"), *(getattr(c, "eos_token_id", None) for c in configs)]
        if self.adapter and self.adapter.folder.holds("generation_config.json"):
            settings = settings | self.adapter.folder.read_json("generation_config.json")
        is_gguf = isinstance(self.origin, GgufCheckpoint)
        modelfile = self.origin.modelfile if is_gguf else NO_MODELFILE
        return Defaults.read(settings, ends, self.tokenizer, modelfile)


@dataclass(frozen=True)
class Placement:
    backend: str = "auto"
    device: str = "auto"
    weights: str | None = None
    context: int | None = None  # that the user wants
    cache: str | None = None  # the format of keys and values


def find_adapter(location: Location | Adapter | None) -> Adapter | None:
    if location is None or isinstance(location, Adapter):
        return location
    if not isinstance(location, str | os.PathLike):
        raise checks.refusal("adapter", "a hub id or a folder", location)
    return Adapter(Folder.find(location))


def locate(draft: DraftModel, target: str) -> DraftModel:
    """Find its folder. One that `foretell distill` wrote stands for its base with its adapter."""
    if draft.model in ("self", OWN_HEAD) or not isinstance(draft.model, str | os.PathLike):
        return draft
    folder = find_model(draft.model)
    record = DraftRecord.read(folder) if isinstance(folder, Folder) else None
    if record is None:
        return replace(draft, model=folder)
    if draft.adapter or draft.exit_layer or draft.skip_layers:
        raise ForetellError(f"{folder.name} brings its own adapter and choice of layers")
    if Path(record.target).name != Path(target).name:
        log.warning("%s was trained to follow %s, not %s", folder.name, record.target, target)
    tuned = replace(
        draft,
        model=record.base,
        adapter=draft.model,
        exit_layer=record.exit_layer,
        skip_layers=record.skip_layers,
        weights=draft.weights or record.weights,
    )
    return locate(tuned, target)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _has_cuda() -> bool:
    if not has_torch():
        return False
    from foretell.backends.torch.loading import has_cuda

    return has_cuda()


class Models:
    """A target, and the drafts that are loaded for it. Native ones share their threads."""

    def __init__(
        self,
        source: Source,
        placement: Placement,
        threads: int | None,
        *,
        compiled: bool,
    ) -> None:
        """`compiled` is for those on the torch back end."""
        self._compiled = compiled
        self.source = source
        self._threads = threads
        self._release_helpers: Callable[[], None] = lambda: None
        self.target = self._load(source, placement, ALL_LAYERS, source.adapter, is_draft=False)

    @cached_property
    def processor(self) -> Processor:
        return new_processor(self._threads)

    def hand_over(self) -> None:
        """Releases this thread's OpenMP helpers, before another thread runs torch."""
        self._release_helpers()

    def load_draft(
        self, draft: DraftModel
    ) -> tuple["NativeModel | NativeHead | TorchModel", Source]:
        draft = locate(draft, self.source.name)
        if draft.model == OWN_HEAD or (isinstance(draft.model, Folder) and head_kind(draft.model)):
            return self._load_head(draft), self.source
        layers = LayerChoice(draft.exit_layer, tuple(draft.skip_layers))
        adapter = find_adapter(draft.adapter)
        placement = Placement(draft.backend, draft.device, draft.weights)
        if draft.model != "self":
            source = Source.find(draft.model, draft.tokenizer, adapter=adapter)
        elif placement == Placement() and not (adapter and adapter.weights):
            return self.target.sharing_weights(layers, adapter), self.source
        else:
            source, adapter = self.source, adapter or self.source.adapter
        if draft.backend == draft.device == "auto" and isinstance(source.origin, Checkpoint):
            placement = replace(placement, device=self.target.device)
        return self._load(source, placement, layers, adapter, is_draft=True), source

    def _load_head(self, draft: DraftModel) -> NativeHead:
        placed = draft.backend == "torch" or draft.device not in ("auto", "cpu")
        if placed or not isinstance(self.target, NativeModel):
            raise ForetellError(f"{draft.name} is a trained head, which needs the native back end")
        if draft.adapter or draft.exit_layer or draft.skip_layers:
            raise ForetellError(
                f"{draft.name} is a trained head, with no adapter or layers to skip"
            )
        origin = self.source.origin if draft.model == OWN_HEAD else HeadCheckpoint(draft.model)
        return NativeHead(origin, self.target, draft.weights or self._draft_format(origin))

    def _draft_format(self, origin: Any) -> str | None:
        """int8, or q4 for a target of few bits, whose passes are short. A quantized file is kept
        as it is."""
        if isinstance(origin, GgufCheckpoint) and origin.is_quantized:
            return None
        is_narrow = isinstance(self.target, NativeModel) and self.target.weights.bits < 7
        return "q4" if is_narrow else "int8"

    def _load(
        self,
        source: Source,
        placement: Placement,
        layers: LayerChoice,
        adapter: Adapter | None,
        *,
        is_draft: bool,
    ) -> "NativeModel | TorchModel":
        return_freed_memory()
        try:
            check_native(source.origin, placement)
            format = placement.weights or (self._draft_format(source.origin) if is_draft else None)
            merge = is_draft and format in QUANTIZED
            return NativeModel.load(
                source.origin,
                self.processor,
                format,
                layers,
                adapter,
                merge=merge,
                wanted_context=placement.context,
                cache=placement.cache,
            )
        except UnsupportedModelError as error:
            if placement.backend == "native" or isinstance(source.origin, GgufCheckpoint):
                raise
            if placement.cache:
                raise UnsupportedModelError(
                    f"cache needs the native back end, but {error}"
                ) from error
            if not has_torch():
                advice = 'the torch back end is missing: pip install "foretell[torch]"'
                raise UnsupportedModelError(f"{error}, and {advice}") from error
            reason = error
        from foretell.backends.torch import loading, openmp
        from foretell.backends.torch.compiled import CompiledModel
        from foretell.backends.torch.model import TorchModel

        self._release_helpers = openmp.release_helpers
        if self._threads:
            loading.set_threads(self._threads)
        if isinstance(source.origin, Checkpoint):
            module = loading.load_module(source.origin, placement.device, placement.weights)
        else:
            module = loading.unwrap(source.origin, source.name, placement.device, placement.weights)
        kind = CompiledModel if self._compiled else TorchModel
        model = kind(module, source.name, layers, adapter)
        if placement.backend == "auto" and model.device == "cpu":
            log.warning("%s runs on torch, several times slower: %s", source.name, reason)
        return model


def check_native(origin: Any, placement: Placement) -> None:
    """Raises UnsupportedModelError if the model is for torch, whatever its family."""
    if isinstance(origin, GgufCheckpoint):
        if placement.backend == "torch" or placement.device not in ("auto", "cpu"):
            raise UnsupportedModelError("a GGUF file runs only on the native back end, on the CPU")
        return
    if placement.backend == "torch":
        raise UnsupportedModelError('backend="torch" was asked for')
    if not isinstance(origin, Checkpoint):
        raise UnsupportedModelError("the native back end takes a hub id or a folder, not an object")
    if placement.device not in ("auto", "cpu"):
        raise UnsupportedModelError(f"the native back end does not run on {placement.device}")
    undecided = placement.backend == placement.device == "auto"
    if undecided and placement.weights not in QUANTIZED and not placement.cache and _has_cuda():
        raise UnsupportedModelError("a CUDA device is faster")


def load_models(
    model: Any,
    *,
    adapter: Location | None = None,
    weights: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    max_context: int | None = None,
    compile: bool | None = None,
    tokenizer: Any = None,
    cache: str | None = None,
) -> Models:
    checks.optional_integer("max_context", max_context, 2)
    check_placement(weights, backend, device)
    if cache is not None:
        checks.one_of("cache", cache, ("f32", "f16", "int8"))
    checks.optional_integer("threads", threads, 1, 1024)
    if not isinstance(compile, bool | None):
        raise checks.refusal("compile", "True, False or None", compile)
    if compile and backend == "native":
        raise ForetellError("compile is for the torch back end; the native one needs none")
    placement = Placement("torch" if compile else backend, device, weights, max_context, cache)
    source = Source.find(model, tokenizer, revision, adapter)
    return Models(source, placement, threads, compiled=bool(compile))
