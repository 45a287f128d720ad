"""Files from Ollama's own converter, put in llama.cpp's layout. Any other file stays as it is.

They hold the encoders of other media, name some things differently, and leave out values that
Ollama's code supplied.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.checkpoints.gguf.contents import Contents
from foretell.checkpoints.gguf.file import Tensor, floats_of
from foretell.checkpoints.gguf.tokens import UNUSED

_OTHER_MEDIA = ("v.", "a.", "mm.", "model.vision_tower.")
_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# What the model's config lacks is written as 0 or as nothing.
_UNSET = ("feed_forward_length", "attention.key_length", "rope.scaling.type")
# The converter knows few pre-tokenizers, and calls the others "default".
_PRE_TOKENIZERS = {
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe"), "tekken"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "gpt-oss": "gpt-4o",
}
_PRE = "tokenizer.ggml.pre"
_MTP_NAMES = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.shared_head.norm": "nextn.shared_head_norm",
}


def translate(contents: Contents) -> bool:
    """Returns whether the file holds encoders of other media, as only Ollama's do."""
    has_media = any(name.startswith(_OTHER_MEDIA) for name in contents.tensors)
    _rename_architecture(contents)
    own = _Own(contents)
    if family := _FAMILIES.get(contents.architecture):
        family(own)
    contents.tensors = {
        name: tensor
        for name, tensor in contents.tensors.items()
        if not name.startswith((*_OTHER_MEDIA, "mtp."))
    }
    for theirs, key in _KEYS.items():
        own.fill({key: own.pop(theirs)})
    for key in _UNSET:
        if isinstance(value := own.get(key), int | str) and value in (0, "", "default"):
            own.pop(key)
    if own.lacks_pre_tokenizer and contents.architecture in _PRE_TOKENIZERS:
        contents.metadata[_PRE] = _PRE_TOKENIZERS[contents.architecture]
    return has_media


class _Own:
    """The metadata under an architecture's own prefix."""

    def __init__(self, contents: Contents) -> None:
        self.metadata, self.tensors = contents.metadata, contents.tensors
        self._prefix = f"{contents.architecture}."

    @property
    def lacks_pre_tokenizer(self) -> bool:
        return str(self.metadata.get(_PRE, "")) in ("", "default")

    def get(self, key: str) -> Any:
        return self.metadata.get(self._prefix + key)

    def pop(self, key: str) -> Any:
        return self.metadata.pop(self._prefix + key, None)

    def set(self, key: str, value: Any) -> None:
        self.metadata[self._prefix + key] = value

    def fill(self, values: Mapping[str, Any]) -> None:
        """Sets those that it lacks."""
        for key, value in values.items():
            if value is not None and self.get(key) is None:
                self.set(key, value)

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        for name in [name for name in self.tensors if re.search(pattern, name)]:
            self.tensors[re.sub(pattern, replacement, name)] = self.tensors.pop(name)


@dataclass(frozen=True)
class _PlusOne(Tensor):
    """A norm that was stored without its 1."""

    def read(self) -> NDArray[Any]:
        return floats_of(super().read()) + 1


def _rename_architecture(contents: Contents) -> None:
    old = contents.architecture
    new = _ARCHITECTURES.get(old, old)
    if old == "nemotron_h_omni":
        new = "nemotron_h_moe" if contents.metadata.get(f"{old}.expert_count") else "nemotron_h"
    if new != old:
        keys = [key for key in contents.metadata if key.startswith(f"{old}.")]
        contents.metadata |= {new + key.removeprefix(old): contents.metadata[key] for key in keys}
        contents.metadata["general.architecture"] = new


def _llama(own: _Own) -> None:
    """The first files of Llama 3 name no pre-tokenizer."""
    tokens = own.metadata.get("tokenizer.ggml.tokens", ())
    is_byte_level = own.metadata.get("tokenizer.ggml.model") == "gpt2"
    if is_byte_level and own.lacks_pre_tokenizer and "<|start_header_id|>" in tokens:
        own.metadata[_PRE] = "llama-bpe"


def _gemma2(own: _Own) -> None:
    own.metadata.setdefault("tokenizer.ggml.add_space_prefix", False)


def _gemma3(own: _Own) -> None:
    _gemma2(own)
    epsilon = "attention.layer_norm_rms_epsilon"
    marks = ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")
    if own.get(epsilon) and not any(map(own.get, marks)):
        return
    own.fill({epsilon: 1e-6})
    if (own.get("context_length") or 0) >= 131_072:  # the 4B, the 12B and the 27B
        own.fill({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    if (own.get("block_count"), own.get("final_logit_softcapping")) == (26, 30):
        own.pop("final_logit_softcapping")  # the 1B has none, whatever its file says
    # The token for an image lies past the embeddings, so its text must be read as any other.
    if (types := own.metadata.get("tokenizer.ggml.token_type")) is not None:
        is_held = np.arange(len(types)) < own.tensors["token_embd.weight"].shape[0]
        own.metadata["tokenizer.ggml.token_type"] = np.where(is_held, types, UNUSED)


def _gemma4(own: _Own) -> None:
    if own.metadata.get("tokenizer.ggml.model") == "llama":
        own.metadata["tokenizer.ggml.model"] = "gemma4"
    own.rename_tensors(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _gpt_oss(own: _Own) -> None:
    own.fill({"rope.scaling.type": "yarn"})
    own.rename_tensors(r"\.attn_out\.", ".attn_output.")
    own.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    own.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")


def _lfm2(own: _Own) -> None:
    if "output_norm.weight" in own.tensors and "token_embd_norm.weight" not in own.tensors:
        own.rename_tensors(r"^output_norm\.", "token_embd_norm.")
        own.metadata[_PRE] = "lfm2"
        if gate := own.tensors.get("blk.0.ffn_gate.weight"):  # the key may be from before rounding
            own.set("feed_forward_length", gate.shape[0])


def _olmo(own: _Own) -> None:
    own.fill({"rope.scaling.yarn_attn_factor": own.get("rope.scaling.attn_factor")})


def _qwen3_5(own: _Own) -> None:
    """A head keeps its names and its norms from the checkpoint, and follows the last block."""
    own.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    if "mtp.fc.weight" not in own.tensors or own.get("nextn_predict_layers"):
        return
    block = own.get("block_count")
    own.set("block_count", block + 1)
    own.set("nextn_predict_layers", 1)
    for name, tensor in list(own.tensors.items()):
        module, _, kind = name.rpartition(".")
        is_in_layer = module.startswith("mtp.layers.0.")
        if part := module.removeprefix("mtp.layers.0.") if is_in_layer else _MTP_NAMES.get(module):
            stored = _PlusOne(**vars(tensor)) if part.endswith("norm") else tensor
            own.tensors[f"blk.{block}.{part}.{kind}"] = stored


def _nemotron_h(own: _Own) -> None:
    own.rename_tensors(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    own.rename_tensors(r"\.ffn_latent_out\.", ".ffn_latent_up.")


_FAMILIES: Mapping[str, Callable[[_Own], None]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "nemotron_h_moe": _nemotron_h,
    "olmo2": _olmo,
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen3_5),
}
