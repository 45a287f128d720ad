"""The language models on this machine, and how each would run. Listing uses no network."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from foretell.architectures.families import HEADS, describe
from foretell.architectures.loading import open_gguf
from foretell.backends.native.identity import code_digest
from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf import file_names, lm_studio, ollama, places
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.heads import refuse_head
from foretell.checkpoints.tensors import stamp
from foretell.core.cache_folder import CacheFolder
from foretell.core.errors import ForetellError
from foretell.runtime.building import has_torch, is_native
from foretell.runtime.candidates import Candidates
from foretell.runtime.downloads import fetch
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source
from foretell.settings.spec import ModelSpec

# The hub's ids that have no owner. Each means that model, even where it is part of another's name.
_OWNERLESS = re.compile(r"(distil)?gpt2(-\w+)?")


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `load` takes it
    family: str
    bytes: int
    backend: str
    draft: str
    context: int | None = None  # if it is native

    @property
    def can_run(self) -> bool:
        return self.backend in ("native", "torch")

    @property
    def public_name(self) -> str:
        """It does not say where a file is. LM Studio keeps each under its owner and repository."""
        path = Path(self.name)
        return "/".join(path.parts[-3:]) if path.is_absolute() else self.name


class Stored(NamedTuple):
    """Files that may be a language model."""

    name: str
    weights: Sequence[Path]
    folder: Folder | None = None  # unless it is GGUF


def cached_models() -> list[CachedModel]:
    """In the Hugging Face cache, and then in LM Studio's and Ollama's stores."""
    return list(filter(None, map(_remembered, stored_models())))


def entry_for(name: str) -> CachedModel:
    """For any model that `load` takes. It is downloaded if need be."""
    fetch(source := Source.of(ModelSpec(name)))
    if isinstance(model := source.origin, GgufCheckpoint):
        stored = Stored(name, model.paths)
    else:
        stored = Stored(name, sorted(model.folder.path.glob("*.safetensors")), model.folder)
    if not (entry := _remembered(stored)) or not entry.can_run:
        raise ForetellError(f"{name} cannot run here" + (f": {entry.backend}" if entry else ""))
    return entry


def complete(name: str) -> str:
    """The name of the one model on this machine that has `name` as a part, or else `name`."""
    if (
        not name
        or "/" in name
        or name.startswith(ollama.PREFIX)
        or Path(name).expanduser().exists()
    ):
        return name
    found = [each for each in stored_models() if name.lower() in each.name.lower()]
    exact = [each for each in found if each.name.lower().endswith(f"/{name.lower()}")]
    chosen = exact if exact or _OWNERLESS.fullmatch(name) else found
    names = [each.name for each in chosen if len(chosen) == 1 or _remembered(each)]
    if len(names) > 1:
        raise ForetellError(f"{name} is part of several names: {', '.join(names)}")
    return names[0] if names else name


def stored_models() -> Iterator[Stored]:
    for name in hub.cached_names():
        path = hub.cached_snapshot(name)
        if path and hub.is_loadable(path):
            yield Stored(name, sorted(path.glob("*.safetensors")), Folder(name, path, path.name))
        files = places.cached_models(name)
        for file in file_names.models_among(files):
            yield Stored(f"{name}:{file_names.label_of(file, files)}", files[file])
    for path in lm_studio.models():
        yield Stored(str(path), [path.with_name(part) for part in file_names.parts_of(path.name)])
    for name in ollama.names():
        with suppress(ForetellError):
            yield Stored(name, ollama.find(name).files)


def _remembered(stored: Stored) -> CachedModel | None:
    """A model's siblings follow from its tokenizer, which takes a second to read."""
    files = sorted(stored.folder.path.iterdir()) if stored.folder else stored.weights
    stamps = [stamp(file) for file in files if file.exists()]
    key = (stored.name, stamps, has_torch(), code_digest())
    folder = CacheFolder("configs")
    answer = folder.remembered("listed", key, lambda: json.dumps(_fields(stored)).encode())
    if not (fields := json.loads(answer)):
        return None
    return CachedModel(**fields | {"draft": _draft(fields["draft"]) if fields["draft"] else "-"})


def _fields(stored: Stored) -> dict[str, object] | None:
    """Those of a CachedModel, but with its Candidates for a draft."""
    name, size = stored.name, sum(path.stat().st_size for path in stored.weights if path.exists())
    try:
        model = Checkpoint(stored.folder) if stored.folder else _open_gguf(stored)
        refuse_head(model)
        if isinstance(model, Checkpoint) and not _writes_text(model):
            return None
        runs_natively = isinstance(model, GgufCheckpoint) or is_native(model)
        backend = "native" if runs_natively else "torch" if has_torch() else "torch (not installed)"
        context = describe(model).context if runs_natively else None
        is_whole = not isinstance(model, Checkpoint) or model.is_downloaded
        drafts = Source.find(stored.folder or model).candidates(native=runs_natively and is_whole)
        own = {"family": model.config.model_type, "draft": asdict(drafts), "context": context}
    except ForetellError as error:
        if stored.folder:  # an adapter, or a model that needs remote code
            return None
        backend, own = f"none: {error}", {"family": "-", "draft": None}
    return {"name": name, "bytes": size, "backend": backend, **own}


def _open_gguf(stored: Stored) -> GgufCheckpoint:
    in_ollama = ollama.find(stored.name) if stored.name.startswith(ollama.PREFIX) else None
    return open_gguf(stored.name, [*stored.weights], in_ollama)


def _draft(fields: dict[str, Any]) -> str:
    """It is not remembered, since it depends on what else is on this machine."""
    models = [Candidate(*each) for each in fields["models"]]
    candidates = replace(Candidates(**fields), models=models)
    with hub.offline():
        return "+".join([*candidates.names[:1], "lookup"])


def _writes_text(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    heads = (name.endswith(HEADS) for name in config.architectures or ())
    return all(heads) and not config.is_encoder_decoder
