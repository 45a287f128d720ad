"""The families of models, each in a file of its own."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from foretell.architectures.description import Description
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints import scaled
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core.errors import UnsupportedModelError, explained

_FILES = (
    "gemma", "gemma4", "gpt2", "gpt_oss", "granite", "granite_hybrid", "lfm2", "lfm3", "llama",
    "mistral", "nemotron_h", "olmo", "olmoe", "phi3", "qwen2", "qwen3", "qwen3_5", "qwen3_vl",
    "smollm3",
)  # fmt: skip
_ALL: list[Family] = [import_module(f"{__name__}.{file}").FAMILY for file in _FILES]
FAMILIES = {model_type: family for family in _ALL for model_type in family.decoders}
GGUF_FAMILIES = {architecture: family for family in _ALL for architecture in family.gguf_configs}
MULTIMODAL = tuple(model_type for family in _ALL for model_type in family.multimodal)
HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def text_config(whole: Any) -> Any:
    return whole.text_config if whole.model_type in MULTIMODAL else whole


def describe(
    checkpoint: Checkpoint | GgufCheckpoint, wanted_context: int | None = None
) -> Description:
    """Raises UnsupportedModelError unless the engine implements all that the config asks for."""
    origin = "config.json" if isinstance(checkpoint, Checkpoint) else "the metadata"
    with explained(f"{origin} of {checkpoint.name} is damaged"):
        try:
            return _describe(checkpoint, wanted_context)
        except UnimplementedError as missing:
            raise UnsupportedModelError(
                f"the native back end does not implement {missing}, which {checkpoint.name} uses"
            ) from None


def _describe(checkpoint: Checkpoint | GgufCheckpoint, wanted_context: int | None) -> Description:
    whole, config = checkpoint.config, text_config(checkpoint.config)
    if not (family := FAMILIES.get(config.model_type)):
        raise UnimplementedError(f"the architecture {config.model_type}")
    if checkpoint.quantization and not scaled.is_read(whole.quantization_config):
        raise UnimplementedError(f"{checkpoint.quantization} weights")
    for name in whole.architectures or ():
        if not name.endswith(HEADS):
            raise UnimplementedError(f"the architecture {name}")
    if not getattr(config, "is_causal", True):
        raise UnimplementedError("is_causal")
    if set().union(*config.per_layer.values()) - set(family.per_layer):
        raise UnimplementedError("per_layer_config")
    described = family.decoders[config.model_type](Parts(config, wanted_context))
    return replace(described, tied=bool(whole.tie_word_embeddings))
