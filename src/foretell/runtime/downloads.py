"""Fetching models without loading them, and the draft that "auto" settles on."""

import logging
from collections.abc import Callable

from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.heads import as_head
from foretell.checkpoints.hub import UnreachableHubError
from foretell.core.errors import ForetellError
from foretell.runtime.building import is_native
from foretell.runtime.candidates import Candidates
from foretell.runtime.siblings import BLOCK_DRAFTERS
from foretell.runtime.sizes import Download, is_on_machine
from foretell.runtime.sources import Source, locate, log
from foretell.settings.drafts import OWN_HEAD, DraftModel
from foretell.settings.spec import ModelSpec

_OPEN_LICENCES = ("apache-2.0", "bsd-2-clause", "bsd-3-clause", "cc-by-4.0", "cc0-1.0", "mit")


def choose_draft(candidates: Candidates, use: Callable[[str], object]) -> str | None:
    """The best for which `use` succeeds. Only the first failure gets a line, and a hub that has
    not answered once is not asked again."""
    can_download, level = True, logging.WARNING
    for name in candidates.names:
        if not can_download and not is_on_machine(name):
            continue
        try:
            if download := Download.of(name, patient=False):
                _check_licence(name)
                download.announce(" as the draft")
            use(name)
        except ForetellError as error:
            log.log(level, "Drafting without %s: %s", name, error)
            can_download &= not isinstance(error, UnreachableHubError)
            level = logging.DEBUG
        else:
            return name
    return None


def _check_licence(name: str) -> None:
    """Block drafters come from many publishers, some of whom restrict their use."""
    if name in BLOCK_DRAFTERS and (licence := hub.licence_of(name)) not in _OPEN_LICENCES:
        raise ForetellError(f"its licence is {licence}; to accept it, give it as the draft")


def automatic_draft(spec: ModelSpec, *, native: bool = False) -> str | None:
    """What "auto" would choose, for a target that is not loaded yet. With `native`, it may be a
    head or a GGUF file if the target allows."""
    source = Source.of(spec)
    native = native and spec.backend != "torch" and is_native(source.origin)
    return choose_draft(source.candidates(native=native), lambda n: fetch_draft(n, spec.model))


def fetch(source: Source) -> None:
    """The weights that its back end will read. GGUF files and adapters are fetched when found."""
    if isinstance(source.origin, Checkpoint):
        _ = source.origin.text_tensors if is_native(source.origin) else source.origin.tensors


def fetch_draft(name: str, target: str) -> None:
    draft = locate(DraftModel(name), target)
    if head := as_head(draft.model):
        _ = head.tensors
    elif draft.model not in ("self", OWN_HEAD):
        fetch(Source.find(draft.model, adapter=draft.adapter))
