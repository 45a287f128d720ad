"""What the shaders implement. Every other part or field of a description is refused by name."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from foretell.architectures import description as parts
from foretell.backends.gpu.sizes import ACTIVATIONS, MOST_CHOICES, MOST_EXPERTS, THREADS
from foretell.core.errors import UnsupportedModelError

_BLOCK = "before inputs output after scale"
# A field that is not here must have its default.
_IMPLEMENTED = {
    parts.Description: "embeddings layers norm head tied logit_scale logit_cap context unused",
    parts.Norm: "name size epsilon offset",
    parts.Layer: "mixer feed_forward",
    parts.Attention: f"{_BLOCK} heads kv_heads head_dim score_scale score_cap window rope "
    "query_norm key_norm growth growth_period gate",
    parts.DeltaNet: f"{_BLOCK} convolution key_heads key_dim decay_rates decay_biases norm tiled "
    "order",
    parts.FeedForward: f"{_BLOCK} activation",
    parts.Mixture: "before router experts active normalize shared shared_gate after scale",
}
_VALUES = {"activation": ACTIVATIONS, "gate": ("none", "each_value")}


def check_support(name: str, description: parts.Description) -> None:
    if missing := list(dict.fromkeys(_unknown(description)) or dict.fromkeys(_unfit(description))):
        raise unsupported(name, " or ".join(missing))


def unsupported(name: str, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"the GPU back end does not implement {what}, which {name} needs")


def _unknown(part: Any) -> Iterator[str]:
    if (kind := type(part)) not in _IMPLEMENTED:
        yield from [kind.__name__] * (not isinstance(part, parts.Part))
        return
    known = _IMPLEMENTED[kind].split()
    for field in fields(part):
        value = getattr(part, field.name)
        if field.name not in known and value != field.default:
            yield f"{kind.__name__}.{field.name}"
        elif value not in _VALUES.get(field.name, [value]):
            yield f"{field.name}={value}"
        else:
            for each in filter(is_dataclass, value if isinstance(value, tuple) else [value]):
                yield from _unknown(each)


def _unfit(description: parts.Description) -> Iterator[str]:
    """Sizes that the shaders cannot take."""
    if description.embeddings.width % 4:
        yield f"a hidden size of {description.embeddings.width}"
    for block in (b for layer in description.layers for b in (layer.mixer, layer.feed_forward)):
        match block:
            case None:
                yield "a layer of one block"
            case parts.Attention() if block.head_dim > THREADS:
                yield f"heads of {block.head_dim}"
            case parts.DeltaNet() if (size := max(block.key_dim, block.norm.size)) > THREADS:
                yield f"heads of {size}"
            case parts.Mixture(experts=experts, active=active):
                if len(experts) >= MOST_EXPERTS or active >= MOST_CHOICES or block.router.bias:
                    yield f"a router to {active} of {len(experts)} experts, or one with a bias"
