"""A trained draft head in a folder of its own. It has no tokenizer, and cannot run alone."""

from typing import Any

import numpy as np

from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.head import GgufHead
from foretell.checkpoints.names import bare
from foretell.core.errors import ForetellError
from foretell.core.sampling import Ids


def head_kind(folder: Folder) -> str | None:
    """None if the folder holds anything but a head."""
    stored = folder.read_json("config.json") if folder.holds("config.json") else {}
    if kind := stored.get("speculators_model_type"):
        return str(kind)
    if stored.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "gemma4_assistant"
    classes = str(stored.get("architectures")).lower()
    if "dflash_config" in stored or "dflash" in classes or "dspark" in classes:
        return "dflash"
    is_eagle = "draft_vocab_size" in stored or "eagle3" in classes
    return "eagle3" if is_eagle else None


def as_head(model: Any) -> "HeadCheckpoint | GgufHead | None":
    """`model` is what a name was found to be."""
    if isinstance(model, Folder) and head_kind(model):
        return HeadCheckpoint(model)
    return model if isinstance(model, GgufHead) else None


def refuse_head(model: Any) -> None:
    if isinstance(model, GgufHead) or (isinstance(model, Folder) and head_kind(model)):
        raise ForetellError(f"{model.name} is a draft head: give it as `draft`, with its model")


class HeadCheckpoint(Checkpoint):
    def __init__(self, folder: Folder) -> None:
        self.kind = head_kind(folder)
        self.settings = folder.read_json("config.json")
        super().__init__(folder, self.settings.get("transformer_layer_config"))

    @property
    def target(self) -> Any:
        """The name of the model that it was trained for, if it says."""
        verifier = (self.settings.get("speculators_config") or {}).get("verifier") or {}
        return verifier.get("name_or_path")

    def holds(self, tensor: str) -> bool:
        return any(bare(name) == tensor for name in self.tensors.shapes)

    def token_ids(self, tensor: str, count: int, *, offsets: bool) -> Ids:
        """With `offsets`, it stores each less its index."""
        self.tensors.require(tensor, (count,))
        tokens = self.tensors.read(tensor, integers=True).astype(np.int64)
        return tokens + np.arange(count) if offsets else tokens
