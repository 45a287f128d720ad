"""The names of tensors and modules, which differ with the class that saved them."""

import logging
import re
from collections.abc import Iterable

log = logging.getLogger("foretell")

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer)\.)*")
_OTHER_MEDIA = re.compile(
    r"visual\.|(?:vision|audio)_tower\.|embed_(?:vision|audio)\.|multi_modal_proj"
)
# Buffers that older transformers saved, and layers that only draft.
_NO_EFFECT = re.compile(r"\.rotary_emb\.inv_freq$|\.attn\.(?:masked_)?bias$|^mtp\.")


def bare(name: str) -> str:
    """The same for a causal model, its base model, and a multimodal model's text part."""
    return _WRAPPERS.sub("", name)


def is_text(name: str) -> bool:
    """Whether it lies outside a multimodal model's vision and audio parts."""
    return not _OTHER_MEDIA.match(bare(name))


def report_unused(model: str, tensors: Iterable[str]) -> None:
    """A tensor that the config has no place for suggests that the config is wrong."""
    if names := sorted(name for name in tensors if is_text(name) and not _NO_EFFECT.search(name)):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        log.warning("%s holds %s%s, which its config does not use", model, names[0], more)
