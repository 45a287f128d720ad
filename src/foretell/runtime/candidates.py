"""The drafts that "auto" tries for a target, in order, under the names by which they can be had."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from foretell.backends.machine import default_threads
from foretell.checkpoints import hub
from foretell.checkpoints.gguf import file_names, lm_studio, ollama, places
from foretell.runtime.siblings import PARD, Candidate, is_copy, published_block_head, published_head

_LEAST_BITS = 4  # with fewer, a small model guesses badly
_WIDE_THREADS = 4  # a thread verifies about two rows in the time that the weights take to read
_OLLAMA_VARIANTS = r"(-instruct|-it)?(-q[4-8]\w*|-b?fp?16)?"


@dataclass(frozen=True)
class Candidates:
    """The fields are plain data that follow from the target alone. The properties look at what is
    around it now."""

    target: str
    native: bool  # it does not run on torch, which takes neither heads nor GGUF files
    models: Sequence[Candidate]
    own_heads: Sequence[str] = ()  # that come with the target
    has_experts: bool = False
    takes_heads: bool = True  # a GPU does not
    threads: int | None = None  # unless the machine's
    # The rest is for a GGUF target.
    file: str | None = None  # its first
    takes_mtp_file: bool = False
    quantization: str | None = None  # in which to download a draft model

    @cached_property
    def heads(self) -> list[str]:
        """Of each kind, those with the target or beside it come before those published apart."""
        if not (self.native and self.takes_heads):
            return []
        published = published_head(self.target)
        eagles = [name for name in published if "eagle" in name]
        own = [*self.own_heads, *self._beside("mtp"), *(n for n in published if n not in eagles)]
        blocks = [*self._beside("dspark", "dflash"), *published_block_head(self.target)]
        best = [*blocks, *own] if self._is_wide else [*own, *blocks]
        return [*best, *self._beside("eagle3"), *eagles]

    @cached_property
    def names(self) -> list[str]:
        """Trained heads come before any draft model."""
        return [*self.heads, *(name for model in self.models for name in self._copies(model))]

    @property
    def _is_wide(self) -> bool:
        """Whether the target's pass has room for the late guesses in which a block is better than a
        model's own head. With experts, each further row may need other weights."""
        return not self.has_experts and (self.threads or default_threads()) >= _WIDE_THREADS

    def _beside(self, *kinds: str) -> list[str]:
        if not self.file or ("mtp" in kinds and not self.takes_mtp_file):
            return []
        return places.heads_beside(self.target, Path(self.file), kinds)

    def _copies(self, model: Candidate) -> list[str]:
        """Those on this machine, whichever program fetched them, and then the downloads."""
        own = Path(model.name).name
        repositories = [each for each in hub.cached_names() if is_copy(each, own)]
        names = sorted(filter(hub.has_weights, repositories), key=lambda each: each != model.name)
        pard = [PARD[model.name]] if model.name in PARD else []
        names = [*filter(hub.has_weights, pard), *names]
        if self.native:
            files = [name for each in repositories for name in _cached_ggufs(each)]
            files += [str(path) for path in lm_studio.models() if is_copy(path.name, own)]
            names += [name for name in files if (file_names.bits_of(name) or 0) >= _LEAST_BITS]
            names += _in_ollama(model.ollama) if model.ollama else []
            names += pard * self._is_wide
            names += [f"{model.gguf}:{self.quantization}"] * bool(model.gguf and self.quantization)
        return list(dict.fromkeys([*names, model.name]))


def _cached_ggufs(repository: str) -> list[str]:
    files = places.cached_models(repository)
    return [f"{repository}:{file_names.label_of(f, files)}" for f in file_names.models_among(files)]


def _in_ollama(model: str) -> list[str]:
    pattern = re.compile(re.escape(ollama.PREFIX + model) + _OLLAMA_VARIANTS, re.IGNORECASE)
    return list(filter(pattern.fullmatch, ollama.names()))
