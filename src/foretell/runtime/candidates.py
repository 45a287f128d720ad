"""The drafts that "auto" tries for a target, in order, under the names by which they can be had."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from foretell.checkpoints import hub
from foretell.checkpoints.gguf import file_names, lm_studio, ollama, places
from foretell.runtime.siblings import Candidate, is_copy, published_head

_LEAST_BITS = 4  # with fewer, a small model guesses badly
_OLLAMA_VARIANTS = r"(-instruct|-it)?(-q[4-8]\w*|-b?fp?16)?"


@dataclass(frozen=True)
class Candidates:
    """The fields are plain data that follow from the target alone. The properties look at what is
    around it now."""

    target: str
    native: bool  # heads and GGUF files need that back end
    models: Sequence[Candidate]
    own_heads: Sequence[str] = ()  # that come with the target
    # The rest is for a GGUF target.
    file: str | None = None  # its first
    head_files: Sequence[str] = ()  # the kinds that it can use
    quantization: str | None = None  # in which to download a draft model

    @cached_property
    def heads(self) -> list[str]:
        """Those that come with the target, that lie beside it, and that are published apart."""
        if not self.native:
            return []
        file = self.file and Path(self.file)
        beside = places.heads_beside(self.target, file, self.head_files) if file else []
        return [*self.own_heads, *beside, *published_head(self.target)]

    @cached_property
    def names(self) -> list[str]:
        """Trained heads come before any draft model."""
        return [*self.heads, *(name for model in self.models for name in self._copies(model))]

    def _copies(self, model: Candidate) -> list[str]:
        """Those on this machine, whichever program fetched them, and then the downloads."""
        own = Path(model.name).name
        repositories = [each for each in hub.cached_names() if is_copy(each, own)]
        names = sorted(filter(hub.has_weights, repositories), key=lambda each: each != model.name)
        if self.native:
            files = [name for each in repositories for name in _cached_ggufs(each)]
            files += [str(path) for path in lm_studio.models() if is_copy(path.name, own)]
            names += [name for name in files if (file_names.bits_of(name) or 0) >= _LEAST_BITS]
            names += _in_ollama(model.ollama) if model.ollama else []
            names += [f"{model.gguf}:{self.quantization}"] * bool(model.gguf and self.quantization)
        return list(dict.fromkeys([*names, model.name]))


def _cached_ggufs(repository: str) -> list[str]:
    files = places.cached_models(repository)
    return [f"{repository}:{file_names.label_of(f, files)}" for f in file_names.models_among(files)]


def _in_ollama(model: str) -> list[str]:
    pattern = re.compile(re.escape(ollama.PREFIX + model) + _OLLAMA_VARIANTS, re.IGNORECASE)
    return list(filter(pattern.fullmatch, ollama.names()))
