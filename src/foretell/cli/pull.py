"""`foretell pull`."""

import os
from typing import Annotated

from typer import Argument, Option

from foretell.cli.flags import DraftFlag
from foretell.cli.terminal import note
from foretell.core.errors import ForetellError
from foretell.runtime.downloads import automatic_draft, fetch, fetch_draft
from foretell.runtime.sources import Source
from foretell.settings.spec import DEFAULT_MODEL, ModelSpec


def pull(
    name: Annotated[str | None, Argument(help="A hub id, or owner/repo:Q4_K_M.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="The same, as a flag.")] = None,
    draft: DraftFlag = "auto",
    adapter: Annotated[str | None, Option(help="A PEFT LoRA for the target.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
) -> None:
    """Download a model and its draft, for use offline."""
    if name and model:
        raise ForetellError("name one model")
    target = name or model or DEFAULT_MODEL
    spec = ModelSpec(target, adapter=adapter, revision=revision)
    fetch(Source.of(spec))
    drafts: list[str] = []
    for each in [draft] if os.path.isdir(draft) else draft.split("+"):
        if each == "auto":
            drafts += filter(None, [automatic_draft(spec, heads=True)])
        elif each not in ("none", "lookup"):
            fetch_draft(each, target)
            drafts.append(each)
    note(f"{target} is ready" + "".join(f", with the draft {each}" for each in drafts))
