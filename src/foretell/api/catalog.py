"""The language models on this machine, and how each would run. It never uses the network."""

from contextlib import suppress
from dataclasses import dataclass

import huggingface_hub

from foretell.api.models import Placement, Source, check_native, has_torch
from foretell.backends.native.families import HEADS, describe
from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, UnsupportedModelError


@dataclass(frozen=True)
class CachedModel:
    name: str
    family: str
    bytes: int
    backend: str
    draft: str


def cached_models() -> list[CachedModel]:
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except huggingface_hub.CacheNotFound:
        return []
    found = []
    for name in sorted(each.repo_id for each in repositories if each.repo_type == "model"):
        path = hub.cached_snapshot(name)
        if path and hub.is_loadable(path):
            with suppress(ForetellError):  # an adapter, or a model that needs remote code
                checkpoint = Checkpoint(Folder(name, path, path.name))
                if _writes_text(checkpoint):
                    found.append(_entry(checkpoint))
    return found


def _writes_text(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    heads = (name.endswith(HEADS) for name in config.architectures or ())
    return all(heads) and not config.is_encoder_decoder


def _entry(checkpoint: Checkpoint) -> CachedModel:
    try:
        check_native(checkpoint, Placement())
        describe(checkpoint)
        backend = "native"
    except UnsupportedModelError:
        backend = "torch" if has_torch() else "torch (not installed)"
    drafts = [each.name for each in Source.find(checkpoint.folder).draft_candidates()]
    return CachedModel(
        name=checkpoint.name,
        family=checkpoint.config.model_type,
        bytes=sum(file.stat().st_size for file in checkpoint.folder.path.glob("*.safetensors")),
        backend=backend,
        draft="+".join([*drafts[:1], "lookup"]),
    )
