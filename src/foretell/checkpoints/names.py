"""The names of tensors and modules, which differ with the class that saved them."""

import re
from collections.abc import Iterable

from foretell.core.errors import ForetellError

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer|backbone)\.)*")
_OTHER_MEDIA = re.compile(
    r"visual\.|(?:vision|audio)_tower\.|embed_(?:vision|audio)\.|vision_embedder\.|multi_modal_proj"
)
# What published checkpoints hold beside a text model, and their makers write text without.
_NO_EFFECT = re.compile(
    r"""
    (^|\.)(vision|visual|audio|speech|image|video)[._]    # encoders of other media
    | (^|\.)(mtp|medusa)[._]                              # layers that only draft
    | ^(v_head|value_head|score|classifier|cls|multiple_choice_head)\.    # heads for other tasks
    | \.(inv_freq|cos_cached|sin_cached|position_ids)$    # buffers that follow from the config
    | \.(attn|attention)\.(bias|masked_bias|causal_mask)$ # and stored causal masks
    | \.(input|input_global|q|k|v|kv|prob)_scale$ | [._]activation_scale$  # to round activations
    | ^(d2t|t2d|verifier_.+)$                             # of a head's vocabulary and training
    | \._extra_state$                # of training
    """,
    re.VERBOSE,
)


def bare(name: str) -> str:
    """The same for a causal model, its base model, and a multimodal model's text part."""
    name = name.replace(".self_attn.gate_proj", ".self_attn.g_proj")  # LFM3 has both,
    name = name.replace("_codebook.weight", "_codebook")  # as DFlash 2 has these
    return _WRAPPERS.sub("", name)


def is_text(name: str) -> bool:
    """Whether it lies outside a multimodal model's vision and audio parts."""
    return not _OTHER_MEDIA.match(bare(name))


def report_unused(model: str, tensors: Iterable[str]) -> None:
    """Raises unless they have no effect: without a layer, bias or scale it is another model."""
    if names := sorted(n for n in tensors if is_text(n) and not _NO_EFFECT.search(bare(n))):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        raise ForetellError(
            f"{model} holds the tensor {names[0]}{more}, for which its config has no place, "
            "so it would not run as it was trained"
        )
