"""A model that has been found, built on the back end that suits it."""

import importlib.util
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from foretell.architectures.description import BlockHead
from foretell.architectures.families import describe
from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import return_freed_memory
from foretell.backends.native.block_head import NativeBlockHead
from foretell.backends.native.head import NativeHead
from foretell.backends.native.head_weights import HeadWeights
from foretell.backends.native.model import NativeModel, Processor, new_processor
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.heads import as_head
from foretell.core.errors import ForetellError, TooLargeError, UnsupportedModelError
from foretell.core.protocols import Model
from foretell.runtime.sizes import with_advice
from foretell.runtime.sources import FEW_BITS, Source, find_adapter, locate, log
from foretell.settings.drafts import OWN_HEAD, QUANTIZED, DraftModel
from foretell.settings.spec import ModelSpec

if TYPE_CHECKING:
    from foretell.backends.gpu.model import GpuModel
    from foretell.backends.torch.model import TorchModel

Built: TypeAlias = "NativeModel | GpuModel | TorchModel"

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and either under WSL


@dataclass
class ThreadPool:
    """The threads on which all the models of an engine compute."""

    threads: int | None = None
    release_helpers: Callable[[], None] = lambda: None  # torch's, once a model runs on it

    @cached_property
    def processor(self) -> Processor:
        return new_processor(self.threads)


@dataclass(frozen=True)
class Target:
    """A built model with what it was made from, which its drafts are fitted to."""

    spec: ModelSpec
    source: Source
    model: Built
    pool: ThreadPool

    @staticmethod
    def load(spec: ModelSpec, pool: ThreadPool | None = None) -> "Target":
        source, pool = Source.of(spec), pool or ThreadPool()
        try:
            model = _build(spec, source, pool, compiled=bool(spec.compile))
        except TooLargeError as error:
            raise with_advice(error, source.origin) from None
        return Target(spec, source, model, pool)

    def load_draft(self, draft: DraftModel) -> tuple[Model, Source]:
        draft = locate(draft, self.source.name)
        if head := self.source.origin if draft.model == OWN_HEAD else as_head(draft.model):
            return self._load_head(draft, head), self.source
        layers = LayerChoice(draft.exit_layer, tuple(draft.skip_layers))
        adapter = find_adapter(draft.adapter)
        is_unplaced = draft.backend == draft.device == "auto"
        if draft.model != "self":
            source = Source.find(draft.model, draft.tokenizer, adapter=adapter)
        elif is_unplaced and not draft.weights and self._can_share(adapter):
            return self.model.sharing_weights(layers, adapter), replace(
                self.source, adapter=adapter
            )
        else:
            source = replace(self.source, adapter=adapter or self.source.adapter)
        if is_unplaced and self.model.device == "gpu":
            with suppress(UnsupportedModelError):  # it guesses as well on the CPU
                spec = ModelSpec(draft.model, weights=draft.weights, device="gpu")
                return _build(spec, source, self.pool, layers, compiled=False), source
        follows = (
            is_unplaced and self.model.device != "gpu" and isinstance(source.origin, Checkpoint)
        )
        device = self.model.device if follows else draft.device
        spec = ModelSpec(draft.model, weights=draft.weights, backend=draft.backend, device=device)
        format, compiled = self._draft_format(draft, source.origin), bool(self.spec.compile)
        return _build(spec, source, self.pool, layers, format, compiled=compiled), source

    def _can_share(self, adapter: Adapter | None) -> bool:
        """Whether a "self" draft with this adapter can run on the target's own weights."""
        return not adapter or not (adapter.weights or self.model.device == "gpu")

    def _load_head(self, draft: DraftModel, origin: Any) -> NativeHead | NativeBlockHead:
        placed = draft.backend == "torch" or draft.device not in ("auto", "cpu")
        if placed or not isinstance(self.model, NativeModel):
            raise ForetellError(f"{draft.name} is a trained head, which needs the native back end")
        if draft.adapter or draft.exit_layer or draft.skip_layers:
            raise ForetellError(
                f"{draft.name} is a trained head, with no adapter or layers to skip"
            )
        weights = HeadWeights.load(origin, self.model, self._draft_format(draft, origin))
        is_block = isinstance(weights.head, BlockHead)
        return NativeBlockHead(weights, origin.stamps) if is_block else NativeHead(weights)

    def _draft_format(self, draft: DraftModel, origin: Any) -> str | None:
        """By default int8, or q4 for a target of few bits, whose passes are short. A quantized
        file is kept as it is."""
        if draft.weights or (isinstance(origin, GgufCheckpoint) and origin.is_quantized):
            return draft.weights
        is_narrow = isinstance(self.model, NativeModel) and self.model.weights.bits < FEW_BITS
        return "q4" if is_narrow else "int8"


def _build(
    spec: ModelSpec,
    source: Source,
    pool: ThreadPool,
    layers: LayerChoice = ALL_LAYERS,
    draft_format: str | None = None,
    *,
    compiled: bool,
) -> Built:
    """`draft_format` is for the native back end, and `compiled` for torch."""
    return_freed_memory()
    if spec.device == "gpu":
        return _build_on_gpu(spec, source, pool, layers)
    try:
        check_native(source.origin, spec)
        return NativeModel.load(
            source.origin,
            pool.processor,
            draft_format or spec.weights,
            layers,
            source.adapter,
            merge=draft_format in QUANTIZED,
            wanted_context=spec.max_context,
            cache=spec.cache,
        )
    except UnsupportedModelError as error:
        if spec.backend == "native" or isinstance(source.origin, GgufCheckpoint):
            raise
        if spec.cache:
            raise UnsupportedModelError(f"cache needs the native back end, but {error}") from error
        if not has_torch():
            advice = 'the torch back end is missing: pip install "foretell[torch]"'
            raise UnsupportedModelError(f"{error}, and {advice}") from error
        reason = str(error)
    from foretell.backends.torch import loading, openmp
    from foretell.backends.torch.compiled import CompiledModel
    from foretell.backends.torch.model import TorchModel

    pool.release_helpers = openmp.release_helpers
    if pool.threads:
        loading.set_threads(pool.threads)
    if isinstance(source.origin, Checkpoint):
        module = loading.load_module(source.origin, spec.device, spec.weights)
    else:
        module = loading.unwrap(source.origin, source.name, spec.device, spec.weights)
    model = (CompiledModel if compiled else TorchModel)(module, source.name, layers, source.adapter)
    if spec.backend == "auto" and model.device == "cpu":
        log.warning("%s runs on torch, several times slower: %s", source.name, reason)
    return model


def _build_on_gpu(spec: ModelSpec, source: Source, pool: ThreadPool, layers: LayerChoice) -> Built:
    if spec.backend == "torch" or not isinstance(source.origin, Checkpoint | GgufCheckpoint):
        raise UnsupportedModelError('device="gpu" is not for torch, which takes "cuda" or "mps"')
    if source.adapter or spec.cache not in (None, "f16"):
        missing = "adapters" if source.adapter else f"cache={spec.cache}"
        raise UnsupportedModelError(f"the GPU back end does not implement {missing}")
    if not importlib.util.find_spec("wgpu"):
        raise ForetellError('the GPU back end is missing: pip install "foretell[gpu]"')
    from foretell.backends.gpu.model import GpuModel

    return GpuModel.load(source.origin, pool.processor, spec.weights, layers, spec.max_context)


def check_native(origin: Any, spec: ModelSpec) -> None:
    """Raises UnsupportedModelError if the model is for torch, whatever its family."""
    if isinstance(origin, GgufCheckpoint):
        if spec.backend == "torch" or spec.device not in ("auto", "cpu"):
            raise UnsupportedModelError('a GGUF file does not run on torch; use "cpu" or "gpu"')
        return
    if spec.backend == "torch":
        raise UnsupportedModelError('backend="torch" was asked for')
    if not isinstance(origin, Checkpoint):
        raise UnsupportedModelError("the native back end takes a hub id or a folder, not an object")
    if spec.device not in ("auto", "cpu"):
        raise UnsupportedModelError(f"the native back end does not run on {spec.device}")
    undecided = spec.backend == spec.device == "auto"
    if undecided and spec.weights not in QUANTIZED and not spec.cache and _has_cuda():
        raise UnsupportedModelError("a CUDA device is faster")


def is_native(origin: Any) -> bool:
    """Whether it would run on the native back end, with no setting given."""
    with suppress(UnsupportedModelError):
        check_native(origin, ModelSpec())
        return bool(describe(origin))
    return False


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _has_cuda() -> bool:
    """torch takes seconds to import, so it is asked only where a GPU's driver is."""
    if not has_torch() or not any(map(os.path.exists, _GPU_DRIVERS)):
        return False
    from foretell.backends.torch.loading import has_cuda

    return has_cuda()
