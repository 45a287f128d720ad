"""`foretell rm`."""

import sys
from typing import Annotated

from typer import Argument, Option, confirm

from foretell.checkpoints.removal import Removal
from foretell.cli.terminal import note, visible
from foretell.core.checks import size_of
from foretell.core.errors import ForetellError
from foretell.runtime.catalog import complete, stored_models


def rm(
    name: Annotated[str, Argument(help="As `foretell models` lists it, or a unique part of that.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a model from the Hugging Face cache, which other programs may use too."""
    name = complete(name)
    if not (stored := next((each for each in stored_models() if each.name == name), None)):
        raise ForetellError(f"{name} is not among the models that `foretell models` lists")
    removal = Removal.of(name, stored.weights)
    question = f"Delete {visible(name)} ({size_of(removal.bytes)}) from the Hugging Face cache?"
    if not yes and not sys.stdin.isatty():
        raise ForetellError("there is no terminal on which to ask, so give --yes")
    if yes or confirm(question, err=True):
        removal.carry_out()
        note(f"Deleted {name}, which frees {size_of(removal.bytes)}")
