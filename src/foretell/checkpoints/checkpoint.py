"""A model's configs and tensors. No remote code and no pickle is ever loaded."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained

_INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}


class Tensors:
    """Safetensors files. The library checks them, but would copy each tensor that it read."""

    def __init__(self, owner: str, files: Iterable[Path]) -> None:
        self._owner = owner
        self._places: dict[str, tuple[Path, int]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for file in files:
            with (
                explained(f"{file.name} of {owner} is damaged"),
                safe_open(file, "np") as checked,
                file.open("rb") as raw,
            ):
                header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
                for name in checked.offset_keys():
                    self._places[name] = (file, raw.tell() + header[name]["data_offsets"][0])
                    self.shapes[name] = tuple(header[name]["shape"])
                    self.dtypes[name] = header[name]["dtype"]

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.shapes:
            raise ForetellError(f"{self._owner} lacks the tensor {name}")
        if self.shapes[name] != shape:
            raise ForetellError(
                f"the tensor {name} of {self._owner} has shape {self.shapes[name]}, "
                f"but its config asks for {shape}"
            )

    def read(self, name: str) -> NDArray[Any]:
        """A view of the file. Copy what is to be kept: mapped pages count as memory."""
        file, offset = self._places[name]
        with explained(f"cannot read the {self.dtypes[name]} tensor {name} of {self._owner}"):
            view = np.memmap(file, _DTYPES[self.dtypes[name]], "r", offset, self.shapes[name])
        return np.require(view, requirements=["ALIGNED", "ENSUREARRAY"])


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
