"""Checkpoints and users' own objects, as transformers models."""

import copy
import logging
import math
from typing import Any

import torch
import transformers

from foretell.backends.machine import check_memory
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.names import report_unused
from foretell.core.errors import ForetellError, explained

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_WITHOUT_CAUSAL_CLASS = ("mistral3", "qwen3_vl", "qwen3_vl_moe")


# Whatever in transformers' report matters is raised below, in one line.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: "LOAD REPORT" not in str(record.msg)
)


def has_cuda() -> bool:
    return torch.cuda.is_available()


def set_threads(threads: int) -> None:
    torch.set_num_threads(threads)


def load_module(checkpoint: Checkpoint, device: str, weights: str | None) -> Any:
    name, config = checkpoint.name, checkpoint.reference_config
    if weights and weights not in _DTYPES:
        raise ForetellError(f"{weights} weights need the native back end, which cannot run {name}")
    loader: Any = transformers.AutoModelForCausalLM
    if config.model_type in _WITHOUT_CAUSAL_CLASS:
        loader = transformers.AutoModelForImageTextToText
    elif type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ForetellError(f"{name} is a {config.model_type}, not a causal language model")
    if device == "auto":
        device = "cuda" if has_cuda() else "mps" if torch.backends.mps.is_available() else "cpu"
    with explained(f"cannot use the device {device}"):
        torch.zeros(1, device=device)

    dtype = _DTYPES[weights] if weights else config.dtype or torch.float32
    if device == "cpu" and not checkpoint.is_downloaded and not checkpoint.quantization:
        check_memory(name, _parameter_count(loader, config) * dtype.itemsize)
    count = sum(map(math.prod, checkpoint.tensors.shapes.values()))  # which fetches the files too
    if device == "cpu":
        check_memory(name, count * dtype.itemsize)
    # Only transformers' eager attention applies a soft cap on the scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with explained(f"cannot load the {checkpoint.quantization or 'stored'} weights of {name}"):
        loaded: Any = loader.from_pretrained(
            checkpoint.folder.path,
            config=config,
            generation_config=transformers.GenerationConfig(),  # sampling is not left to it
            dtype=dtype if weights else "auto",
            device_map=device,
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    module, report = loaded
    if missing := report["missing_keys"]:
        raise ForetellError(f"{name} lacks the tensor {min(missing)}")
    for tensor, stored, wanted in report["mismatched_keys"]:
        raise ForetellError(
            f"the tensor {tensor} of {name} has shape {tuple(stored)}, "
            f"but its config asks for {tuple(wanted)}"
        )
    for tensor, values in module.named_parameters():
        if values.dtype in _DTYPES.values() and not _is_finite(values):
            raise ForetellError(f"the tensor {tensor} of {name} holds values that are not finite")
    report_unused(name, (n for n in report["unexpected_keys"] if not checkpoint.is_idle(n)))
    return module


def _parameter_count(loader: Any, config: Any) -> int:
    """From the config alone."""
    with explained(f"cannot build {config.name_or_path}"), torch.device("meta"):
        return int(loader.from_config(copy.deepcopy(config)).num_parameters())


def _is_finite(values: torch.Tensor) -> bool:
    """The extremes show an infinity or a NaN, and take no memory."""
    return not values.numel() or bool(torch.stack(values.detach().aminmax()).isfinite().all())


def unwrap(model: Any, name: str, device: str, weights: str | None) -> Any:
    """The transformers model inside a user's object. PEFT's LoRA layers live inside it too."""
    if weights and _DTYPES.get(weights) != model.dtype:
        raise ForetellError(f"{name} is already loaded as {model.dtype}; leave `weights` out")
    if device != "auto" and not str(model.device).startswith(device):
        raise ForetellError(f"{name} is already loaded on {model.device}; leave `device` out")
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ForetellError(f"{name} uses prompt tuning, which is not implemented")
    return model.get_base_model()
