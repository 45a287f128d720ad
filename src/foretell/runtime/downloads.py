"""Fetching models without loading them, and the draft that "auto" settles on."""

import os
from collections.abc import Callable

from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.heads import HeadCheckpoint, head_kind
from foretell.core.errors import ForetellError
from foretell.runtime.building import is_native
from foretell.runtime.sources import Source, locate, log
from foretell.settings.drafts import OWN_HEAD, DraftModel
from foretell.settings.spec import ModelSpec


def choose_draft(source: Source, use: Callable[[str], object], *, heads: bool) -> str | None:
    """The best for which `use` succeeds. A hub that does not answer is not waited for."""
    for name, parameters in source.candidates(heads=heads):
        try:
            if name != OWN_HEAD and not os.path.isdir(name) and not hub.has_weights(name):
                hub.check_reachable(name)
                log.info("Downloading %s (%.1f GB) as the draft", name, 2 * parameters / 1e9)
            use(name)
        except ForetellError as error:
            log.warning("Drafting without %s: %s", name, error)
        else:
            return name
    return None


def automatic_draft(spec: ModelSpec, *, heads: bool = False) -> str | None:
    """What "auto" would choose, for a target that is not loaded yet."""
    source = Source.of(spec)
    heads = heads and spec.backend != "torch" and is_native(source.origin)
    return choose_draft(source, lambda name: fetch_draft(name, spec.model), heads=heads)


def fetch(source: Source) -> None:
    """The weights that its back end will read. GGUF files and adapters are fetched when found."""
    if isinstance(source.origin, Checkpoint):
        _ = source.origin.text_tensors if is_native(source.origin) else source.origin.tensors


def fetch_draft(name: str, target: str) -> None:
    draft = locate(DraftModel(name), target)
    if isinstance(draft.model, Folder) and head_kind(draft.model):
        _ = HeadCheckpoint(draft.model).tensors
    elif draft.model not in ("self", OWN_HEAD):
        fetch(Source.find(draft.model, adapter=draft.adapter))
