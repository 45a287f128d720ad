"""A model's configs and tensors. No remote code and no pickle is ever loaded."""

import re
from functools import cached_property
from typing import Any

from foretell.checkpoints import reference
from foretell.checkpoints.config import ModelConfig
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.names import bare, is_text
from foretell.checkpoints.resolving import resolved
from foretell.checkpoints.tensors import Tensors
from foretell.core.errors import ForetellError, explained

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Folder, config: dict[str, Any] | None = None) -> None:
        """`config` is in place of the whole of config.json."""
        self.folder = folder
        self.name = folder.name
        if folder.holds("adapter_config.json") and not folder.holds("config.json"):
            raise ForetellError(f"{self.name} is an adapter: give it as `adapter`, with its model")
        if folder.holds("hadamard_packing.json"):
            raise ForetellError(
                f"{self.name} has Hadamard-rotated weights, which are not implemented"
            )
        self._stored = config or folder.read_json("config.json")
        self._resolved = resolved(self.name, self._stored, folder.path)
        fields = self._resolved.get("config") or reference.config_fields(self.reference_config)
        self.config = ModelConfig(fields)
        # Older checkpoints have no file for these settings, and keep them in the config.
        file = "generation_config.json"
        self.generation = folder.read_json(file) if folder.holds(file) else self._stored

    @cached_property
    def reference_config(self) -> Any:
        """The object that transformers has for it."""
        return reference.read_config(self.name, self._stored)

    def tokenizer_fields(self, folder: Folder) -> dict[str, Any] | None:
        """Of the tokenizer in this folder, which may be an adapter's, if they can be had without
        transformers. They are large, and so are not kept."""
        if folder == self.folder and "tokenizer" in self._resolved:
            return self._resolved.pop("tokenizer")  # type: ignore[no-any-return]
        return resolved(self.name, self._stored, folder.path).get("tokenizer")

    @property
    def quantization_config(self) -> dict[str, Any]:
        return getattr(self.config, "quantization_config", None) or {}

    @property
    def quantization(self) -> str | None:
        """The name of the format that the weights are already quantized in, such as AWQ."""
        settings = self.quantization_config
        return str(settings.get("quant_method", "quantized")).upper() if settings else None

    @property
    def declared_format(self) -> str:
        """What the config says of the weights. Where it does not say, the smaller guess."""
        if self.quantization:
            return "int4"
        dtype = self._stored.get("dtype") or self._stored.get("torch_dtype")
        return "f32" if dtype == "float32" else "bf16"

    @property
    def is_downloaded(self) -> bool:
        return not self.folder.commit or all(map(self.folder.holds, self._files(text_only=True)))

    @property
    def stamps(self) -> list[tuple[int, ...]]:
        return self.text_tensors.stamps

    @property
    def has_head(self) -> bool:
        """Whether it holds a layer for multi-token prediction, whatever its config says."""
        return any(bare(name) == "mtp.fc.weight" for name in self.text_tensors.shapes)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.name, map(self.folder.fetch, self._files(text_only=False)))

    @cached_property
    def text_tensors(self) -> Tensors:
        """A shard that holds only vision or audio weights is not even downloaded."""
        return Tensors(self.name, map(self.folder.fetch, self._files(text_only=True)))

    def is_idle(self, tensor: str) -> bool:
        """Whether the model is the same without it: a bias of zeros, as some exporters write for
        every layer, or a part of the drafting layers that the config puts after the last."""
        if layer := re.match(r"layers\.(\d+)\.", bare(tensor)):
            config = self.config.get_text_config()
            drafting = getattr(config, "num_nextn_predict_layers", None)
            if drafting and 0 <= int(layer[1]) - config.num_hidden_layers < drafting:
                return True
        tensors = self.text_tensors
        is_bias = tensor.endswith(".bias") and len(tensors.shapes.get(tensor, ())) == 1
        return is_bias and not tensors.read(tensor).any()

    def _files(self, *, text_only: bool) -> list[str]:
        if self.folder.holds(_WEIGHTS) or not self.folder.holds(_INDEX):
            return [_WEIGHTS]
        with explained(f"{_INDEX} of {self.name} is damaged"):
            places = self.folder.read_json(_INDEX)["weight_map"].items()
            return sorted({str(file) for name, file in places if is_text(name) or not text_only})
