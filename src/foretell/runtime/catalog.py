"""The language models on this machine, and how each would run. It never uses the network."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from foretell.architectures.families import HEADS
from foretell.architectures.loading import open_gguf
from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf import ollama, places
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core.errors import ForetellError
from foretell.runtime.building import has_torch, is_native
from foretell.runtime.sources import Source


@dataclass(frozen=True)
class CachedModel:
    name: str
    family: str
    bytes: int
    backend: str
    draft: str


def cached_models() -> list[CachedModel]:
    """In the Hugging Face cache, and then in LM Studio's and Ollama's stores."""
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except huggingface_hub.CacheNotFound:
        repositories = frozenset()
    found = []
    for name in sorted(each.repo_id for each in repositories if each.repo_type == "model"):
        path = hub.cached_snapshot(name)
        if path and hub.is_loadable(path):
            with suppress(ForetellError):  # an adapter, or a model that needs remote code
                checkpoint = Checkpoint(Folder(name, path, path.name))
                if _writes_text(checkpoint):
                    found.append(_entry(checkpoint))
        files = hub.cached_files(name, "*.gguf")
        for file in files.keys() & places.models_among(files):
            found.append(_gguf_entry(f"{name}:{places.quantization_of(file)}", files[file]))
    found += [_gguf_entry(str(path), path) for path in places.lm_studio_models()]
    for name in ollama.names():
        with suppress(ForetellError):
            found.append(_gguf_entry(name, ollama.find(name).file))
    return found


def _gguf_entry(name: str, first: Path) -> CachedModel:
    paths = [first.with_name(file) for file in places.parts_of(first.name)]
    size = sum(path.stat().st_size for path in paths if path.exists())
    try:
        checkpoint = open_gguf(name, paths)
        return CachedModel(name, checkpoint.config.model_type, size, "native", _draft(checkpoint))
    except ForetellError as error:
        return CachedModel(name, "-", size, f"none: {error}", "-")


def _draft(model: Folder | GgufCheckpoint) -> str:
    source = Source.find(model)
    is_whole = not isinstance(source.origin, Checkpoint) or source.origin.is_downloaded
    drafts = [each.name for each in source.candidates(heads=is_whole)]
    return "+".join([*drafts[:1], "lookup"])


def _writes_text(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    heads = (name.endswith(HEADS) for name in config.architectures or ())
    return all(heads) and not config.is_encoder_decoder


def _entry(checkpoint: Checkpoint) -> CachedModel:
    fallback = "torch" if has_torch() else "torch (not installed)"
    return CachedModel(
        name=checkpoint.name,
        family=checkpoint.config.model_type,
        bytes=sum(file.stat().st_size for file in checkpoint.folder.path.glob("*.safetensors")),
        backend="native" if is_native(checkpoint) else fallback,
        draft=_draft(checkpoint.folder),
    )
