"""Fetching models without loading them, and the draft that "auto" settles on."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from foretell.architectures.families import describe
from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.heads import HeadCheckpoint, head_kind
from foretell.core.errors import ForetellError, UnsupportedModelError
from foretell.runtime.models import Placement, Source, check_native, locate, log
from foretell.runtime.siblings import Candidate
from foretell.settings.drafts import OWN_HEAD, DraftModel


def first_usable(candidates: Iterable[Candidate], use: Callable[[str], object]) -> str | None:
    """The first name for which `use` succeeds. A hub that does not answer is not waited for."""
    for name, parameters in candidates:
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


def automatic_draft(target: str, revision: str | None, *, heads: bool = False) -> str | None:
    """What "auto" would choose, for a target that is not loaded yet."""
    source = Source.find(target, revision=revision)
    first = source.head_candidates() if heads and _is_native(source) else []
    return first_usable(
        [*first, *source.draft_candidates()], lambda name: fetch_draft(name, target)
    )


def fetch(source: Source) -> None:
    """The weights that its back end will read. GGUF files and adapters are fetched when found."""
    if isinstance(source.origin, Checkpoint):
        _ = source.origin.text_tensors if _is_native(source) else source.origin.tensors


def fetch_draft(name: str, target: str) -> None:
    draft = locate(DraftModel(name), target)
    if isinstance(draft.model, Folder) and head_kind(draft.model):
        _ = HeadCheckpoint(draft.model).tensors
    elif draft.model not in ("self", OWN_HEAD):
        fetch(Source.find(draft.model, adapter=draft.adapter))


def _is_native(source: Source) -> bool:
    with suppress(UnsupportedModelError):
        check_native(source.origin, Placement())
        return bool(describe(source.origin))
    return False
