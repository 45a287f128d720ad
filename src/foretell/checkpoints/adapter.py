"""LoRA adapters in PEFT's format, read without PEFT."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from foretell.checkpoints.folder import Folder
from foretell.checkpoints.names import bare, is_text
from foretell.checkpoints.tensors import Tensors, check_finite
from foretell.core.errors import ForetellError, explained
from foretell.core.sampling import Floats

_TENSOR = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.weight")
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


class Changes(NamedTuple):
    """What an adapter does to a model, by the names of the model's modules."""

    terms: Mapping[str, LowRank]
    weights: Mapping[str, NDArray[Any]]  # in place of the model's own: PEFT saves an adapted head


NO_CHANGES = Changes({}, {})


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.name
        self._config = folder.read_json(_CONFIG)
        self._refuse_variants()
        tensors = Tensors(self.name, [folder.fetch("adapter_model.safetensors")])
        self.stamp = (tensors.stamps, self._config)
        factors: dict[str, dict[str, Floats]] = {}
        self.weights: dict[str, NDArray[Any]] = {}
        for name in tensors.shapes:
            match = _TENSOR.fullmatch(name)
            if not match:
                raise self._unimplemented(f"the tensor {name}")
            if match[2] == "base_layer":
                self.weights[match[1]] = tensors.read(name)
                check_finite(self.weights[match[1]], f"the tensor {name} of {self.name}")
            else:
                factors.setdefault(match[1], {})[match[2]] = tensors.read_floats(name)
        with explained(f"the adapter {self.name} is damaged"):
            self._terms = {module: self._term(module, pair) for module, pair in factors.items()}
        if not any(map(is_text, self._terms)):
            raise ForetellError(f"the adapter {self.name} holds no LoRA weights for a text model")

    def fit(
        self, model: str, shapes: Mapping[str, tuple[int, int]], unused: Collection[str] = ()
    ) -> Changes:
        """`shapes` gives (outputs, inputs) for each of the model's linear layers. Terms for its
        `unused` modules, and for vision or audio, cannot change the text and are left out."""
        modules = {bare(module): module for module in shapes}
        idle = set(map(bare, unused))

        def place(module: str, shape: tuple[int, ...]) -> str:
            if shapes.get(modules.get(bare(module), "")) != shape:
                base = self._config.get("base_model_name_or_path") or "another model"
                raise ForetellError(
                    f"the adapter {self.name} was made for {base} "
                    f"and does not fit {model} at {module}"
                )
            return modules[bare(module)]

        terms = {
            place(module, (len(term.up), term.down.shape[1])): term
            for module, term in self._terms.items()
            if is_text(module) and bare(module) not in idle
        }
        with explained(f"{_CONFIG} of {self.name} is damaged"):
            self._check_complete([module for module in shapes if module not in terms])
        weights = {place(name, each.shape): each for name, each in self.weights.items()}
        return Changes(terms, weights)

    def _check_complete(self, unadapted: list[str]) -> None:
        """Its config names modules as the model that it was trained on did."""
        example = max(filter(is_text, self._terms), key=len)
        prefix = example.removesuffix(bare(example))
        for module in filter(is_text, unadapted):
            name = module if module == bare(module) else prefix + bare(module)
            if self._targets(name):
                raise ForetellError(
                    f"the adapter {self.name} is incomplete: it targets {name} "
                    "and has no weights for it"
                )

    def _targets(self, module: str) -> bool:
        """By PEFT's rules: a string is a pattern, and a list holds the ends of names."""

        def among(names: str | list[str] | None) -> bool:
            if isinstance(names, str):
                return bool(re.fullmatch(names, module))
            return any(f".{module}".endswith(f".{name}") for name in names or ())

        chosen = self._config.get("layers_to_transform")
        if chosen not in (None, []):
            layer = re.search(r"\.(\d+)\.", module)
            if not layer or int(layer[1]) not in ([chosen] if isinstance(chosen, int) else chosen):
                return False
        excluded = among(self._config.get("exclude_modules"))
        return among(self._config.get("target_modules")) and not excluded

    def _term(self, module: str, factors: Mapping[str, Floats]) -> LowRank:
        if len(factors) < 2:
            raise ValueError(f"{module} has {min(factors)} alone")
        down, up = factors["lora_A"], factors["lora_B"]
        rank, _ = down.shape
        if up.shape[1:] != (rank,):
            raise ValueError(f"the factors of {module} differ in rank")
        patterns = (self._config.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matches, self._config["lora_alpha"])
        up = up * (alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))
        check_finite(up, f"the scaled term for {module} of {self.name}")
        return LowRank(down, up)

    def _refuse_variants(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._unimplemented(str(config.get("peft_type")))
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise self._unimplemented(f"init_lora_weights={config['init_lora_weights']}")
        for setting, value in config.items():
            if setting not in _PLAIN and value and value != "none":
                raise self._unimplemented(setting)

    def _unimplemented(self, what: str) -> ForetellError:
        return ForetellError(f"the adapter {self.name} uses {what}; only plain LoRA is implemented")
