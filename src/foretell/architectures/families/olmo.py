"""OLMo 2 and 3, which normalize what each block gives rather than what it takes."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def olmo(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        mixer = at.attention(
            bias=at.config.attention_bias,
            window=at.window() if at.config.model_type == "olmo3" else 0,
            before=None,
            after=at.norm("post_attention_layernorm"),
            **at.qk_norms(each_head=False),
        )
        return Layer(mixer, at.mlp(before=None, after=at.norm("post_feedforward_layernorm")))

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    if not fields.get("attention.sliding_window"):
        return fields.usual("olmo2")
    theta = fields.rope()["rope_theta"]
    return fields.usual("olmo3", rope_parameters=fields.ropes(theta, theta)) | fields.windows(4)


_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
FAMILY = Family({"olmo2": olmo, "olmo3": olmo}, {"olmo2": _config}, _NAMES)
