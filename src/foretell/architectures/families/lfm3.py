"""LFM3: short convolutions, and sliding and full attention with a gate on each head."""

from dataclasses import replace

from foretell.architectures.description import Attention, Description, Layer, Norm
from foretell.architectures.families import lfm2
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import FULL, SLIDING, Config, Fields


def _attention(at: Parts) -> Attention:
    bias, before = at.config.attention_bias, at.norm("operator_norm")
    usual = at.attention(bias=bias, before=before, window=at.window(), **at.qk_norms())
    if not at.config.use_attention_gate:
        return usual
    gate = at.linear("self_attn.g_proj", at.heads, at.hidden, precise=True)
    return replace(usual, inputs=(*usual.inputs, gate), gate="each_head")


def _layer(at: Parts) -> Layer:
    def after(name: str) -> Norm | None:
        return at.norm(name) if at.config.use_sandwich_norm else None

    mixer = lfm2.short_conv(at) if at.layer_type("conv", SLIDING) == "conv" else _attention(at)
    mlp = at.mlp("feed_forward", words=lfm2.WORDS, act=None, before=at.norm("ffn_norm"))
    mlp = replace(mlp, after=after("post_ffn_norm"))
    return Layer(replace(mixer, after=after("post_operator_norm")), mlp)


def lfm3(model: Parts) -> Description:
    return model.decoder(_layer, norm=model.norm("embedding_norm"))


def _config(fields: Fields) -> Config:
    config = fields.usual("lfm3") | fields.windows(1)
    kinds = zip(
        fields.recurrent_layers("conv", "shortconv.conv"), config["layer_types"], strict=True
    )
    return config | {
        "layer_types": [window if kind == FULL else kind for kind, window in kinds],
        "rope_parameters": fields.ropes(1e6, 1e4) | {FULL: fields.proportional_rope(1e6)},
        "conv_L_cache": fields.size("shortconv.l_cache"),
        "conv_bias": False,
        "use_sandwich_norm": fields.in_any_layer("post_ffw_norm.weight"),
        "use_attention_gate": fields.in_any_layer("attn_gate.weight"),
    }


_NAMES = {
    "model.embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}
FAMILY = Family({"lfm3": lfm3}, {"lfm3": _config}, lfm2.NAMES | _NAMES)
