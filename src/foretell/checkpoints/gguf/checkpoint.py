"""A model in one GGUF file or several."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from foretell.checkpoints.config import ModelConfig
from foretell.checkpoints.folder import digest_of
from foretell.checkpoints.gguf import file
from foretell.checkpoints.gguf.configs import Config, Fields, config_of
from foretell.checkpoints.gguf.contents import Contents
from foretell.checkpoints.gguf.ollama import NO_MODELFILE, Stored
from foretell.checkpoints.gguf.tokens import Tokens
from foretell.core.errors import ForetellError, explained

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "penalty_last_n",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
    "sequence": "sampler_sequence",
}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # when off
_USUAL_PENALTY_WINDOW = 64  # tokens, in llama.cpp and in Ollama
_NO_MODELS = {
    "adapter": "an adapter",
    "mmproj": "a vision projector",
    "imatrix": "an importance matrix",
}


class GgufCheckpoint:
    """It has the `name`, `config` and `generation` of a Checkpoint."""

    quantization = None  # of the kinds that only torch reads

    def __init__(
        self,
        contents: Contents,
        configs: Mapping[str, Callable[[Fields], Config]],
        stored: Stored | None = None,
    ) -> None:
        """`configs` says, for each architecture, how its metadata becomes a config. `stored` is
        for a model from Ollama's store."""
        self.name, self.paths, self.stamps = contents.name, contents.paths, contents.stamps
        self.metadata, self.tensors = contents.metadata, contents.tensors
        self._template_source = contents.template_source
        self.modelfile = stored.modelfile if stored else NO_MODELFILE
        self.draft = stored and stored.draft
        fields = Fields(self.metadata, self.tensors)
        self.architecture = fields.architecture
        with explained(f"{self.name} is damaged"):
            self._refuse_others(sorted(configs))
            self.config = ModelConfig(config_of(fields, configs[self.architecture]))

    @property
    def generation(self) -> dict[str, Any]:
        stored = {
            # Numbers are stored in 32 bits, and were written in a few digits.
            own: round(value, 6) if isinstance(value, float) else value
            for key, own in _SAMPLING.items()
            if isinstance(value := self.metadata.get(f"general.sampling.{key}"), int | float | str)
        }
        settings = {**stored, **self.modelfile.generation}
        if any(settings.get(key, off) != off for key, off in _PENALTIES.items()):
            settings.setdefault("penalty_last_n", _USUAL_PENALTY_WINDOW)
        with explained(f"{self.name} is damaged"):
            tokens = Tokens(self.metadata)
            return settings | {
                "do_sample": "temperature" in settings,
                "eos_token_id": tokens.ends,
                "suppress_tokens": tokens.suppressed,
            }

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type not in file.FLOATS for tensor in self.tensors.values())

    @property
    def bits(self) -> float:
        """For each weight."""
        count = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        return 8 * sum(tensor.nbytes for tensor in self.tensors.values()) / count

    @property
    def has_head(self) -> bool:
        """Whether it holds a layer for multi-token prediction."""
        return f"blk.{self.config.num_hidden_layers}.nextn.eh_proj.weight" in self.tensors

    def digest(self) -> str:
        return digest_of(self.paths, named=False) + self._template_source

    def _refuse_others(self, known: list[str]) -> None:
        kind = "mmproj" if self.architecture == "clip" else str(self.metadata.get("general.type"))
        if kind in _NO_MODELS:
            raise ForetellError(f"{self.name} is {_NO_MODELS[kind]}, not a language model")
        if (count := self.metadata.get("split.count") or 1) != len(self.paths):
            raise ForetellError(
                f"{self.name} is one of {count} parts; their names must end as in "
                f"-00001-of-{count:05}.gguf"
            )
        if "prism.hadamard.version" in self.metadata:
            raise ForetellError(
                f"{self.name} has Hadamard-rotated weights, which are not implemented"
            )
        if self.architecture not in known:
            raise ForetellError(
                f"{self.name} has the architecture {self.architecture!r}, which is not implemented "
                f"for GGUF; these are: {', '.join(known)}"
            )
