"""Turns draft settings into drafters, and keeps them for later requests."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from foretell.backends.native.block_head import NativeBlockHead
from foretell.backends.native.head import NativeHead
from foretell.backends.native.logits import NativeLogits
from foretell.core.budget import Budget
from foretell.core.disk_prefixes import DiskPrefixes
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Model
from foretell.drafters.block import BlockDrafter
from foretell.drafters.block_head import BlockHeadDrafter
from foretell.drafters.copying import CopyDrafter
from foretell.drafters.drafter import Drafter
from foretell.drafters.forced import ForcedDrafter
from foretell.drafters.head import HeadDrafter
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.prediction import PredictionDrafter
from foretell.drafters.translation import Translated, Translation
from foretell.runtime.building import Target
from foretell.runtime.candidates import Candidates
from foretell.runtime.downloads import choose_draft
from foretell.runtime.sizes import is_on_machine
from foretell.runtime.sources import Source
from foretell.settings.drafts import Draft, DraftModel, Lookup, parts_of
from foretell.text.vocabulary import Vocabulary

Parts = tuple[Lookup | DraftModel, ...]
Drafters = tuple[Drafter, ...]

_MOST_SETS = 16  # kept with what they have learned, beside the first; more than a benchmark races


class DrafterRegistry:
    """Each draft model is loaded once, and stays until closing."""

    def __init__(
        self,
        target: Target,
        prefix_bytes: int | None,
        budget: Budget,
        disk_for: Callable[[Model, str], DiskPrefixes | None],
        *,
        shared: bool,
    ) -> None:
        self._target = target
        self._prefix_bytes = prefix_bytes
        self._budget = budget
        self._disk_for = disk_for
        self._shared = shared
        self._auto: Parts | None = None
        self._loaded: dict[DraftModel, LoadedDraft] = {}
        self._sets: dict[Parts, Drafters] = {}  # the first, and then the most recently used last
        self._lock = threading.Lock()  # for `_sets`
        self._loading = threading.RLock()  # held for minutes, so only by those who need a new model

    def resolve(self, draft: Draft) -> Parts:
        chosen = (self._automatic() if part == "auto" else [part] for part in parts_of(draft))
        return tuple(dict.fromkeys(part for each in chosen for part in each))

    def cached_candidate(self) -> str | None:
        """What "auto" would choose, if that needs no download and is no trained head, which would
        miss the hidden states of a prompt that was read without it."""
        if self._candidates.heads:
            return None
        return next(filter(is_on_machine, self._candidates.names[:1]), None)

    def drafters(self, parts: Parts) -> Drafters:
        for part in parts:
            if isinstance(part, DraftModel):
                self.loaded(part)
        with self._lock:
            if parts not in self._sets:
                drafters = map(self._drafter, parts)
                self._sets[parts] = (ForcedDrafter(), PredictionDrafter(), *drafters)
            elif parts != next(iter(self._sets)):
                self._sets[parts] = self._sets.pop(parts)
            for unused in list(self._sets)[1:-_MOST_SETS]:
                del self._sets[unused]
            return self._sets[parts]

    def loaded(self, draft: DraftModel) -> LoadedDraft:
        weights = replace(draft, gamma=None, confidence=None)
        if weights not in self._loaded:
            with self._loading:
                if weights not in self._loaded:
                    self._loaded[weights] = self._with_view(*self._target.load_draft(weights))
        return self._loaded[weights]

    @property
    def prefixes(self) -> list[PrefixCache[Any]]:
        return [draft.prefixes for draft in list(self._loaded.values())]

    @property
    def disks(self) -> list[DiskPrefixes | None]:
        return [draft.disk for draft in list(self._loaded.values())]

    def forget_text(self) -> None:
        for members in list(self._sets.values()):
            for drafter in members:
                drafter.forget()

    @cached_property
    def _candidates(self) -> Candidates:
        backend, threads = self._target.model.backend, self._target.pool.threads
        found = self._target.source.candidates(native=backend != "torch")
        return replace(found, threads=threads, takes_heads=backend == "native")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._target.source.tokenizer)

    def _with_view(self, model: Model, source: Source) -> LoadedDraft:
        size = model.weight_bytes / self._target.model.weight_bytes
        draft = LoadedDraft(model, size, self._prefix_bytes, self._budget)
        draft.disk = self._disk_for(model, source.name)
        if isinstance(model, NativeHead | NativeBlockHead):
            draft.taps = model.taps
        if isinstance(model, NativeBlockHead):
            draft.mask_token, draft.slots = model.mask_token, model.slots
        if not self._target.source.has_same_tokens(source):
            translation = Translation(
                self._vocabulary,
                Vocabulary(source.tokenizer),
                model.vocab_size,
                source.defaults().ends,
                partial(NativeLogits, self._target.pool.processor),
            )
            draft.view = partial(Translated, translation)
        elif not draft.taps and (pard := source.pard):
            draft.mask_token, draft.slots = pard
        return draft

    def _drafter(self, part: Lookup | DraftModel) -> Drafter:
        if part == Lookup():
            return LookupDrafter(shared=self._shared)
        if isinstance(part, Lookup):
            return CopyDrafter(part.ngram, part.length)
        draft = self.loaded(part)
        of_model, of_head = (
            (ModelDrafter, HeadDrafter)
            if draft.mask_token is None
            else (BlockDrafter, BlockHeadDrafter)
        )
        return (of_head if draft.taps else of_model)(draft, part.gamma, part.confidence)

    def _automatic(self) -> Parts:
        if self._auto is None:
            with self._loading:
                if self._auto is None:
                    chosen = choose_draft(self._candidates, lambda n: self.loaded(DraftModel(n)))
                    self._auto = (DraftModel(chosen), Lookup()) if chosen else (Lookup(),)
        return self._auto
