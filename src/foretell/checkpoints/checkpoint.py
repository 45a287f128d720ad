"""A model's configs and tensors. No remote code and no pickle is ever loaded."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
from numpy.typing import NDArray
from safetensors import safe_open

from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained

_INDEX = "model.safetensors.index.json"


class Tensors:
    """Safetensors files, read a tensor at a time. None stays mapped: that would count as memory."""

    def __init__(self, owner: str, files: Iterable[Path]) -> None:
        self._owner = owner
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for file in files:
            with explained(f"{file.name} of {owner} is damaged"), safe_open(file, "np") as opened:
                for name in opened.offset_keys():
                    entry = opened.get_slice(name)
                    self._files[name] = file
                    self.shapes[name] = tuple(entry.get_shape())
                    self.dtypes[name] = entry.get_dtype()

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise ForetellError(f"{self._owner} lacks the tensor {name}")
        if self.shapes[name] != shape:
            raise ForetellError(
                f"the tensor {name} of {self._owner} has shape {self.shapes[name]}, "
                f"but its config asks for {shape}"
            )

    def read(self, name: str) -> NDArray[Any]:
        with (
            explained(f"cannot read the tensor {name} of {self._owner}"),
            safe_open(self._files[name], "np") as opened,
        ):
            tensor: NDArray[Any] = opened.get_tensor(name)
            return tensor


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        from transformers import CONFIG_MAPPING

        self.folder = folder
        self.name = folder.name
        if folder.holds("adapter_config.json") and not folder.holds("config.json"):
            raise ForetellError(f"{self.name} is an adapter: give it as `adapter`, with its model")
        stored = folder.read_json("config.json")
        kind = stored.get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise ForetellError(
                f"{self.name} has the architecture {kind!r}, which transformers does not know; "
                "remote code is never run"
            )
        with explained(f"config.json of {self.name} is damaged"):
            self.config: Any = CONFIG_MAPPING[kind].from_dict(stored)
        has_generation = folder.holds("generation_config.json")
        self.generation = folder.read_json("generation_config.json") if has_generation else {}

    @property
    def quantization(self) -> str | None:
        """The name of the format that the weights are already quantized in, such as AWQ."""
        settings = getattr(self.config, "quantization_config", None)
        return str(settings.get("quant_method", "quantized")).upper() if settings else None

    @cached_property
    def tensors(self) -> Tensors:
        files = ["model.safetensors"]
        if self.folder.holds(_INDEX) and not self.folder.holds(files[0]):
            with explained(f"{_INDEX} of {self.name} is damaged"):
                files = sorted(set(map(str, self.folder.read_json(_INDEX)["weight_map"].values())))
        return Tensors(self.name, map(self.folder.fetch, files))
