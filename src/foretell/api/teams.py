"""Draft settings into drafters."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace

from foretell.api.drafts import Draft, DraftModel, Lookup
from foretell.api.models import Models, log
from foretell.api.siblings import sibling_of
from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Model
from foretell.drafters.copying import CopyDrafter
from foretell.drafters.drafter import Drafter
from foretell.drafters.forced import ForcedDrafter
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.model import ModelDrafter
from foretell.drafters.prediction import PredictionDrafter
from foretell.drafters.team import Team

Parts = tuple[Lookup | DraftModel, ...]


class Teams:
    """Each draft model is loaded once, and each team keeps what it has learned, until closing."""

    def __init__(self, models: Models, cache_bytes: int | None, *, shared: bool) -> None:
        self._models = models
        self._cache_bytes = cache_bytes
        self._shared = shared
        self._auto: Parts | None = None
        self._loaded: dict[DraftModel, Model] = {}
        self._teams: dict[Parts, Team] = {}
        self._prefixes: list[PrefixCache] = []
        self._lock = threading.RLock()

    def resolve(self, draft: Draft) -> Parts:
        """Reserved names win over folders."""
        if isinstance(draft, Lookup | DraftModel):
            return (draft,)
        if draft is None or draft == "none":
            return ()
        if draft == "lookup":
            return (Lookup(),)
        if draft == "auto":
            return self._automatic()
        if isinstance(draft, str | os.PathLike):
            return (DraftModel(draft),)
        if isinstance(draft, Sequence) and not isinstance(draft, bytes):
            return tuple(dict.fromkeys(part for each in draft for part in self.resolve(each)))
        raise checks.refusal("draft", "a name, a Lookup, a DraftModel or a list of them", draft)

    def team(self, parts: Parts) -> Team:
        with self._lock:
            if parts not in self._teams:
                cheapest_first = sorted(parts, key=lambda part: isinstance(part, DraftModel))
                self._teams[parts] = Team(
                    [ForcedDrafter(), PredictionDrafter(), *map(self._drafter, cheapest_first)]
                )
            return self._teams[parts]

    def model(self, draft: DraftModel) -> Model:
        weights = replace(draft, gamma=None, confidence=None)
        with self._lock:
            if weights not in self._loaded:
                self._loaded[weights] = self._models.load_draft(weights)
            return self._loaded[weights]

    def forget(self, *, text: bool) -> None:
        for prefixes in self._prefixes:
            prefixes.clear()
        for team in self._teams.values() if text else ():
            team.forget()

    def _drafter(self, part: Lookup | DraftModel) -> Drafter:
        if part == Lookup():
            return LookupDrafter(shared=self._shared)
        if isinstance(part, Lookup):
            return CopyDrafter(part.ngram, part.length)
        model = self.model(part)
        size = model.weight_bytes / self._models.target.weight_bytes
        self._prefixes.append(PrefixCache(model, self._cache_bytes))
        return ModelDrafter(model, self._prefixes[-1], size, part.gamma, part.confidence)

    def _automatic(self) -> Parts:
        with self._lock:
            if self._auto is None:
                self._auto = (*self._sibling(), Lookup())
            return self._auto

    def _sibling(self) -> list[DraftModel]:
        if name := sibling_of(self._models.source.name):
            try:
                self.model(DraftModel(name))
            except ForetellError as error:
                log.warning("Drafting without %s: %s", name, error)
            else:
                return [DraftModel(name)]
        return []
