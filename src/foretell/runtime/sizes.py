"""What a download takes and whether it would fit in memory, from a repository's list of files."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from foretell.architectures.families import describe
from foretell.backends.machine import free_memory, own_memory
from foretell.backends.native.formats import formats_for, memory_needed
from foretell.checkpoints import hub
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf import file_names, ollama, places
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core.checks import size_of
from foretell.core.errors import ForetellError, TooLargeError
from foretell.settings.drafts import OWN_HEAD, QUANTIZED
from foretell.settings.spec import ModelSpec

log = logging.getLogger("foretell")

_SAFETENSORS = re.compile(r"model[^/]*\.safetensors")  # some hold `consolidated` copies too
_LOW_BIT_GROWTH = 1.3  # in memory, at most, of a file of under 4 bits
_LEAST_BITS = 4.5  # to which `weights` rounds a wider file


@dataclass(frozen=True)
class Download:
    name: str
    sizes: Mapping[str, int]  # of all the repository's files
    gguf: str | None  # the model's first file, unless it is in safetensors

    @staticmethod
    def of(name: str, revision: str | None = None, *, patient: bool = True) -> "Download | None":
        """None if its weights are on this machine."""
        if is_on_machine(name, revision):
            return None
        sizes = hub.list_files(name.partition(":")[0], revision, patient=patient)
        gguf = places.chosen_file(name, list(sizes)) if places.is_on_hub(name) else None
        return Download(name, sizes, gguf)

    @property
    def bytes(self) -> int:
        safetensors = filter(_SAFETENSORS.fullmatch, self.sizes)
        files = file_names.parts_of(self.gguf) if self.gguf else safetensors
        return sum(self.sizes.get(file, 0) for file in files)

    def memory(self, *, quantized: bool = False) -> float:
        """Roughly, in bytes. `quantized` is on loading."""
        bits = file_names.bits_of(self.gguf or "") or 16
        if bits < 4:
            return _LOW_BIT_GROWTH * self.bytes
        return self.bytes * (min(1, _LEAST_BITS / bits) if quantized else 1)

    def announce(self, role: str = "") -> None:
        if self.bytes:
            log.info("Downloading %s (%s)%s", self.name, size_of(self.bytes), role)

    def check_memory(self, *, quantized: bool) -> None:
        """A model that is loaded now will make way, so its memory counts as free."""
        needed, free = self.memory(quantized=quantized), free_memory() + own_memory()
        if needed > free:
            raise ForetellError(
                f"{self.name} is a download of {size_of(self.bytes)}, which needs about "
                f"{size_of(needed)} of memory{' even as q4' * quantized}, and {size_of(free)} is "
                f"free{_advice(list(self.quantizations_within(free)))}"
            )

    def quantizations_within(self, free: int) -> Iterator[str]:
        """The largest first."""
        others = (replace(self, gguf=file) for file in file_names.models_among(self.sizes))
        for other in sorted(others, key=lambda each: -each.bytes):
            label = file_names.label_of(str(other.gguf), self.sizes)
            if other.gguf != self.gguf and other.memory() <= free and label != other.gguf:
                yield f"{label} ({size_of(other.bytes)})"


def is_on_machine(name: str, revision: str | None = None) -> bool:
    """Whether there is nothing to download for it, if it exists at all."""
    if name in ("self", OWN_HEAD) or name.startswith(ollama.PREFIX):
        return True
    if places.is_on_hub(name):
        return bool(places.cached(name, revision))
    is_path = os.path.exists(os.path.expanduser(name)) or name.endswith(".gguf")
    return is_path or hub.has_weights(name, revision)


def check_download(spec: ModelSpec) -> None:
    """Refuses a GGUF file that would not fit. Safetensors are checked later, by their config."""
    is_gguf = isinstance(spec.model, str) and places.is_on_hub(spec.model)
    if is_gguf and (download := Download.of(spec.model, spec.revision)) and download.gguf:
        if spec.device in ("auto", "cpu"):
            download.check_memory(quantized=spec.weights in QUANTIZED)
        download.announce()


def with_advice(error: TooLargeError, origin: Any) -> ForetellError:
    """It adds the forms of a model that would fit."""
    forms: list[str] = []
    if isinstance(origin, GgufCheckpoint) and places.is_on_hub(origin.name):
        sizes = hub.files_around(origin.paths[0])
        own = next((file for file in sizes if file.endswith(origin.paths[0].name)), None)
        forms += Download(origin.name, sizes, own).quantizations_within(error.free)
    if isinstance(origin, Checkpoint | GgufCheckpoint):
        with suppress(ForetellError):  # only a native family can be quantized on loading
            description = describe(origin)
            for format in ("int8", "q4"):
                formats = formats_for(description, description.parts(), format, lambda _: "bf16")
                if (needed := memory_needed(formats)) <= error.free:
                    forms.append(f"{format} weights ({size_of(needed)})")
    return ForetellError(f"{error}{_advice(forms)}")


def _advice(forms: list[str]) -> str:
    return f"; these would fit: {', '.join(forms)}" if forms else "; choose a smaller model"
