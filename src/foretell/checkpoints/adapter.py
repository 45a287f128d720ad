"""LoRA adapters in PEFT's format, read without PEFT."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from foretell.checkpoints.checkpoint import Tensors
from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained
from foretell.core.sampling import Floats

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_CONFIG = "adapter_config.json"

# Settings that leave inference as plain LoRA. Any other that is switched on names a variant.
_PLAIN = frozenset({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_type",
    "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config",
    "target_modules", "task_type", "use_rslora",
})  # fmt: skip
# These ways to start leave the base weights alone; the others, such as PiSSA, change them.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class LowRank(NamedTuple):
    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], scaled


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.name
        config = folder.read_json(_CONFIG)
        self._base = config.get("base_model_name_or_path")
        self._refuse_variants(config)
        tensors = Tensors(self.name, [folder.fetch("adapter_model.safetensors")])
        factors: dict[str, dict[str, Floats]] = {}
        for name in tensors.shapes:
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = tensors.read(name).astype(np.float32)
            elif not name.endswith(".base_layer.weight"):  # PEFT's copy of an adapted output layer
                raise self._unimplemented(f"the tensor {name}")
        with explained(f"the adapter {self.name} is damaged"):
            self.terms = {module: _term(config, module, pair) for module, pair in factors.items()}

    def check_fit(self, model: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` gives (outputs, inputs) for each of the model's linear layers."""
        for module, (down, up) in self.terms.items():
            if shapes.get(module) != (len(up), down.shape[1]):
                raise ForetellError(
                    f"the adapter {self.name} was made for {self._base or 'another model'} "
                    f"and does not fit {model} at {module}"
                )

    def _refuse_variants(self, config: Mapping[str, Any]) -> None:
        if config.get("peft_type") != "LORA":
            raise self._unimplemented(str(config.get("peft_type")))
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise self._unimplemented(f"init_lora_weights={config['init_lora_weights']}")
        for setting, value in config.items():
            if setting not in _PLAIN and value and value != "none":
                raise self._unimplemented(setting)

    def _unimplemented(self, what: str) -> ForetellError:
        return ForetellError(f"the adapter {self.name} uses {what}; only plain LoRA is implemented")


def _term(config: Mapping[str, Any], module: str, factors: Mapping[str, Floats]) -> LowRank:
    down, up = factors["A"], factors["B"]
    rank, _ = down.shape
    if up.shape[1:] != (rank,):
        raise ValueError(f"the factors of {module} differ in rank")
    patterns = (config.get("alpha_pattern") or {}).items()
    matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matches, config["lora_alpha"])
    return LowRank(down, up * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)))
