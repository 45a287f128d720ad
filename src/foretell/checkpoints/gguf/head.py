"""A trained draft head in a GGUF file of its own."""

from typing import Any

import numpy as np

from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.contents import Contents
from foretell.core.errors import ForetellError
from foretell.core.sampling import Ids

_KINDS = {"gemma4-assistant": "gemma4_assistant", "eagle3": "eagle3", "dflash": "dflash"}
_OPTIONAL = {
    "embed_tokens.weight": "token_embd.weight",
    "lm_head.weight": "output.weight",
    "confidence_head.proj.weight": "conf_proj.weight",
}


def is_head(contents: Contents) -> bool:
    """A model's own head is written with that model's metadata, but without its layers."""
    has_layers = any(name.startswith("blk.0.") for name in contents.tensors)
    has_head = any(".nextn." in name for name in contents.tensors)
    return contents.architecture in _KINDS or (has_head and not has_layers)


class GgufHead(GgufCheckpoint):
    """It answers what a HeadCheckpoint does."""

    target = None  # files do not say which model it was trained for

    @property
    def kind(self) -> str:
        return _KINDS.get(self.architecture, "mtp")

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.to_dict()

    def holds(self, tensor: str) -> bool:
        return _OPTIONAL.get(tensor, tensor) in self.tensors

    def token_ids(self, tensor: str, count: int, *, offsets: bool) -> Ids:
        """The converter has already added each index to its offset."""
        stored = self.tensors.get(tensor)
        if not stored or (stored.type, stored.shape) != ("I64", (count,)):
            raise ForetellError(f"{self.name} lacks the tensor {tensor}, of {count} token ids")
        return np.fromfile(stored.path, "<i8", count, offset=stored.offset)
