"""Gemma 2 and 3."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import Config, Fields


def layer(at: Parts, inner: int | None = None, **changes: Any) -> Layer:
    after = at.norm("post_attention_layernorm")
    mixer = at.attention(bias=at.config.attention_bias, window=at.window(), after=after, **changes)
    before, after = (at.norm(f"{when}_feedforward_layernorm") for when in ("pre", "post"))
    return Layer(mixer, at.mlp(inner=inner, act="hidden_activation", before=before, after=after))


def decoder(model: Parts, layer: Callable[[Parts], Layer], **changes: Any) -> Description:
    if model.config.use_bidirectional_attention not in (None, False, "vision"):
        raise UnimplementedError("use_bidirectional_attention")
    cap = model.config.final_logit_softcapping or 0.0
    return model.decoder(layer, model.hidden**0.5, logit_cap=cap, **changes)


def gemma(model: Parts) -> Description:
    config, model = model.config, replace(model, norm_offset=1.0)
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0.0
    if config.model_type == "gemma2":  # Gemma 3 has a cap too, which transformers does not apply
        return decoder(model, lambda at: layer(at, score_scale=scale, score_cap=cap))
    return decoder(model, lambda at: layer(at, score_scale=scale, **at.qk_norms()))


def usual_config(fields: Fields, model_type: str, period: int) -> Config:
    """What the files of every Gemma hold."""
    return fields.usual(model_type) | {
        **fields.windows(period),
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": None,
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
    }


def _config(fields: Fields, model_type: str, period: int, layers_of_27b: int) -> Config:
    """Files do not hold the scale of the scores, which differs only in the 27B models."""
    config = usual_config(fields, model_type, period)
    wide = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": wide if fields.layers == layers_of_27b else fields.head_dim,
        "attn_logit_softcapping": fields.get("attn_logit_softcapping"),
    }


def _gemma3_config(fields: Fields) -> Config:
    return _config(fields, "gemma3_text", 6, 62) | {"rope_parameters": fields.ropes(1e6, 1e4)}


NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
FAMILY = Family(
    {"gemma2": gemma, "gemma3_text": gemma},
    {"gemma2": lambda fields: _config(fields, "gemma2", 2, 46), "gemma3": _gemma3_config},
    NAMES,
    multimodal=("gemma3",),
)
