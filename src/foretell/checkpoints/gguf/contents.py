"""What the files of one GGUF model hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretell.checkpoints.gguf import file
from foretell.checkpoints.tensors import stamp
from foretell.core.errors import explained


@dataclass
class Contents:
    name: str
    paths: Sequence[Path]
    stamps: list[tuple[int, ...]]
    metadata: dict[str, Any]
    tensors: dict[str, file.Tensor]
    template_source: str = ""  # what chose its chat template, if that is not in the files

    @staticmethod
    def read(name: str, paths: Sequence[Path]) -> "Contents":
        with explained(f"cannot read {name}"):
            stamps = list(map(stamp, paths))
        metadata, tensors = file.read(paths[0])
        for path in paths[1:]:
            tensors |= file.read(path)[1]
        return Contents(name, paths, stamps, metadata, tensors)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))
