"""The text model of Qwen3-VL, dense and with experts.

Its rotation has three axes, which for text are equal.
"""

from foretell.architectures.description import Description, Layer
from foretell.architectures.families import qwen3
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def _layer(at: Parts) -> Layer:
    mixer = at.attention(bias=at.config.attention_bias, **at.qk_norms())
    is_dense = at.config.model_type == "qwen3_vl_text"
    return Layer(mixer, at.mlp() if is_dense else qwen3.feed_forward(at))


def qwen3_vl(model: Parts) -> Description:
    return model.decoder(_layer)


def _config(fields: Fields) -> Config:
    if fields.architecture == "qwen3vl":
        return fields.usual("qwen3_vl_text")
    return fields.usual("qwen3_vl_moe_text") | fields.experts()


FAMILY = Family(
    dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), qwen3_vl),
    dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _config),
    multimodal=("qwen3_vl", "qwen3_vl_moe"),
)
