"""`foretell pull`."""

import os
from typing import Annotated

from typer import Argument, Option

from foretell.cli.flags import DraftFlag
from foretell.cli.terminal import note
from foretell.core.errors import ForetellError
from foretell.runtime.downloads import automatic_draft, fetch, fetch_draft
from foretell.runtime.sizes import Download
from foretell.runtime.sources import Source
from foretell.settings.spec import DEFAULT_MODEL, ModelSpec


def pull(
    name: Annotated[str | None, Argument(help="A hub id, or owner/repo:Q4_K_M.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="The same, as a flag.")] = None,
    draft: DraftFlag = "auto",
    adapter: Annotated[str | None, Option(help="A PEFT LoRA for the target.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    force: Annotated[bool, Option("--force", help="Even if it does not fit in memory.")] = False,
) -> None:
    """Download a model and its draft, for use offline."""
    if name and model:
        raise ForetellError("name one model")
    target = name or model or DEFAULT_MODEL
    spec = ModelSpec(target, adapter=adapter, revision=revision)
    if download := Download.of(target, revision):
        if not force:
            download.check_memory(quantized=not download.gguf)
        download.announce()
    fetch(Source.find(target, revision=revision, adapter=adapter))
    drafts: list[str] = []
    for each in [draft] if os.path.isdir(draft) else draft.split("+"):
        if each == "auto":
            drafts += filter(None, [automatic_draft(spec, native=True)])
        elif each not in ("none", "lookup"):
            if download := Download.of(each):
                download.announce(" as the draft")
            fetch_draft(each, target)
            drafts.append(each)
    note(f"{target} is ready" + "".join(f", with the draft {each}" for each in drafts))
