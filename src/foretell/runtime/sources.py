"""Names into files: a checkpoint, its tokenizer and its adapter. No weights are loaded."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foretell.architectures.head_families import holds_head, takes_mtp_file
from foretell.architectures.loading import find_model
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.draft_record import DraftRecord
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.ollama import NO_MODELFILE
from foretell.checkpoints.gguf.tokens import Tokens
from foretell.checkpoints.heads import refuse_head
from foretell.core import checks, tuning
from foretell.core.errors import ForetellError
from foretell.runtime.candidates import Candidates
from foretell.runtime.defaults import Defaults
from foretell.runtime.siblings import Candidate, candidates
from foretell.runtime.sizes import check_download
from foretell.settings.drafts import (
    OWN_HEAD,
    DraftModel,
    Location,
    name_of,
)
from foretell.settings.spec import ModelSpec
from foretell.text.gguf import with_start_token
from foretell.text.templates import read_template
from foretell.text.tokenizer import Tokenizer

log = logging.getLogger("foretell")

FEW_BITS = 7  # a target with fewer for each weight has short passes, and so gets a 4-bit draft


@dataclass(frozen=True)
class Source:
    """A model that has been found but not loaded: a checkpoint, or an object of the user's."""

    name: str
    origin: Any
    tokenizer: Tokenizer
    adapter: Adapter | None = None

    @staticmethod
    def of(spec: ModelSpec) -> "Source":
        template = spec.chat_template and read_template(spec.chat_template)
        check_download(spec)
        source = Source.find(spec.model, spec.tokenizer, spec.revision, spec.adapter)
        if not template:
            return source
        if isinstance(source.origin, GgufCheckpoint):
            template = with_start_token(template, Tokens(source.origin.metadata))
        return replace(source, tokenizer=source.tokenizer.with_template(template))

    @staticmethod
    def find(
        model: Any,
        tokenizer: Any = None,
        revision: str | None = None,
        adapter: Location | Adapter | None = None,
    ) -> "Source":
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = Tokenizer.load(find_model(tokenizer))
        elif tokenizer is not None:
            tokenizer = Tokenizer(name_of(model), tokenizer)
        if isinstance(model, str | os.PathLike):
            model = find_model(model, revision)
        name, found = name_of(model), find_adapter(adapter)
        if isinstance(model, Folder | GgufCheckpoint):
            refuse_head(model)
            checkpoint = Checkpoint(model) if isinstance(model, Folder) else model
            tuned = found.folder if found else None
            tokenizer = tokenizer or Tokenizer.load(checkpoint, tuned)
            return Source(name, checkpoint, tokenizer, found)
        if not hasattr(model, "config") or not hasattr(model, "forward"):
            raise checks.refusal("a model", "a hub id, a folder or a transformers model", model)
        if tokenizer is None:
            raise ForetellError(f"{name} is already loaded, so it needs tokenizer= as well")
        return Source(name, model, tokenizer, found)

    @property
    def pard(self) -> tuple[int, int] | None:
        """The mask token and the slots, if it or its adapter was tuned to draft a block at once."""
        record = self.adapter and DraftRecord.read(self.adapter.folder)
        if record and record.pard_token is not None:
            return record.pard_token, record.held_out["gamma"]
        if (token := getattr(self.origin.config, "pard_token", None)) is None:
            return None
        return checks.integer(f"pard_token of {self.name}", token, 0), tuning.PARD_SLOTS

    def has_same_tokens(self, other: "Source") -> bool:
        return other.tokenizer is self.tokenizer or self.tokenizer.has_same_tokens(other.tokenizer)

    def draft_candidates(self) -> list[Candidate]:
        return candidates(self.name, self.origin.config, self.tokenizer)

    def candidates(self, *, native: bool) -> Candidates:
        """The drafts for "auto". `native` says whether the target runs on that back end."""
        model = self.origin
        own_heads = [OWN_HEAD] if native and holds_head(model) else []
        config = model.config.get_text_config()
        has_experts = any(getattr(config, f, 0) for f in ("num_experts_per_tok", "top_k_experts"))
        found = Candidates(self.name, native, self.draft_candidates(), own_heads, has_experts)
        if not isinstance(model, GgufCheckpoint):
            return found
        return replace(
            found,
            own_heads=[str(model.draft), *own_heads] if native and model.draft else own_heads,
            file=str(model.paths[0]),
            takes_mtp_file=takes_mtp_file(model),
            quantization="Q4_K_M" if model.bits < FEW_BITS else "Q8_0",
        )

    def defaults(self) -> Defaults:
        """Only what the authors of the model and of its adapter set."""
        if isinstance(self.origin, Checkpoint | GgufCheckpoint):
            settings = self.origin.generation
        else:
            config = getattr(self.origin, "generation_config", None)
            settings = config.to_diff_dict() if config else {}
        configs = (self.origin.config, self.origin.config.get_text_config())
        ends = [settings.get("eos_token_id"), *(getattr(c, "eos_token_id", None) for c in configs)]
        if self.adapter and self.adapter.folder.holds("generation_config.json"):
            settings = settings | self.adapter.folder.read_json("generation_config.json")
        is_gguf = isinstance(self.origin, GgufCheckpoint)
        modelfile = self.origin.modelfile if is_gguf else NO_MODELFILE
        return Defaults.read(settings, ends, self.tokenizer, modelfile)


def find_adapter(location: Location | Adapter | None) -> Adapter | None:
    if location is None or isinstance(location, Adapter):
        return location
    if not isinstance(location, str | os.PathLike):
        raise checks.refusal("adapter", "a hub id or a folder", location)
    return Adapter(Folder.find(location))


def locate(draft: DraftModel, target: str) -> DraftModel:
    """Find its folder. One that `foretell distill` wrote stands for its base with its adapter."""
    if draft.model in ("self", OWN_HEAD) or not isinstance(draft.model, str | os.PathLike):
        return draft
    folder = find_model(draft.model)
    record = DraftRecord.read(folder) if isinstance(folder, Folder) else None
    if record is None:
        return replace(draft, model=folder)
    if draft.adapter or draft.exit_layer or draft.skip_layers:
        raise ForetellError(f"{folder.name} brings its own adapter and choice of layers")
    if Path(record.target).name != Path(target).name:
        log.warning("%s was trained to follow %s, not %s", folder.name, record.target, target)
    tuned = replace(
        draft,
        model=record.base,
        adapter=draft.model,
        exit_layer=record.exit_layer,
        skip_layers=record.skip_layers,
        weights=draft.weights or record.weights,
    )
    return locate(tuned, target)
