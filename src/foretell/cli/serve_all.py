"""`foretell serve --all`."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from foretell.cli.commands import flag_of
from foretell.cli.flags import FOR_ANY_MODEL, FOR_ONE_MODEL, DraftFlags, ModelFlags
from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.runtime.catalog import cached_models, entry_for
from foretell.runtime.library import Library
from foretell.settings.spec import DEFAULT_MODEL

if TYPE_CHECKING:
    from foretell.server.offers import Offers

_KEEP_ALIVE = "10m"
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class AllFlags:
    heading: ClassVar = "Every model"

    all: Annotated[bool, Option("--all", help="Offer all that `foretell models` lists.")] = False
    keep_alive: Annotated[
        str | None,
        Option(help=f"Unload after so long idle: 30s, 2h, or -1 for never. {_KEEP_ALIVE}."),
    ] = None
    memory: Annotated[str | None, Option(help="For weights and caches, such as 12GB.")] = None

    def check(self, target: ModelFlags, draft: str, others: Mapping[str, object]) -> None:
        """`others` are more flags that are for one model."""
        if not self.all:
            if self.keep_alive or self.memory:
                raise ForetellError("--keep-alive and --memory need --all")
            return
        given = {flag_of(name): getattr(target.spec, name) for name in FOR_ONE_MODEL} | {**others}
        given["a draft model"] = draft not in FOR_ANY_MODEL or target.drafting != DraftFlags()
        if flag := next(filter(given.get, given), None):
            raise ForetellError(f"{flag} is for one model, and cannot go with --all")

    def offers(
        self, stack: ExitStack, target: ModelFlags, draft: str, config: Mapping[str, Any]
    ) -> "Offers":
        """A model that --model names is offered too, and answers the requests that name none."""
        from foretell.server.offers import AllModels

        spec, keep_alive = (
            replace(target.spec, draft=draft),
            _seconds(self.keep_alive or _KEEP_ALIVE),
        )
        named = [entry_for(spec.model)] if spec.model != DEFAULT_MODEL else []
        library = Library(spec, replace(target.config, **config), self.memory, keep_alive)
        stack.enter_context(closing(library))
        default = named[0].public_name if named else DEFAULT_MODEL
        offers = AllModels(library, lambda: [*cached_models(), *named], default, spec.max_context)
        if not offers.listed():
            raise ForetellError("there is no model on this machine; `foretell pull` downloads one")
        return offers


def _seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(-?\d+(?:\.\d+)?) ?([smh]?)", text)):
        raise checks.refusal("--keep-alive", "a time such as 90s, 10m or 2h, or -1", text)
    return math.inf if float(found[1]) < 0 else float(found[1]) * _UNITS[found[2]]
