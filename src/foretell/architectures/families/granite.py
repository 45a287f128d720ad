"""Granite 3, dense and with experts."""

from typing import Any

from foretell.architectures.description import Description, Layer, Mixture
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields
from foretell.core.errors import ForetellError


def experts(at: Parts, **changes: Any) -> Mixture:
    names = "block_sparse_moe", "router.layer", "num_local_experts", "intermediate_size"
    return at.mixture(*names, stacks=("input_linear.weight", "output_linear.weight"), **changes)


def granite(model: Parts) -> Description:
    config, scale = model.config, model.config.residual_multiplier

    def layer(at: Parts) -> Layer:
        bias, score_scale = config.attention_bias, config.attention_multiplier
        mixer = at.attention(bias=bias, score_scale=score_scale, scale=scale)
        if config.model_type == "granite":
            return Layer(mixer, at.mlp(bias=config.mlp_bias, scale=scale))
        return Layer(mixer, experts(at, scale=scale))

    return model.decoder(layer, config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def multipliers(fields: Fields) -> Config:
    return {
        "attention_multiplier": fields.get("attention.scale", fields.head_dim**-0.5),
        "embedding_multiplier": fields.get("embedding_scale", 1.0),
        "residual_multiplier": fields.get("residual_scale", 1.0),
        "logits_scaling": fields.get("logit_scale", 1.0),
    }


def _config(fields: Fields) -> Config:
    # A dense Granite 4 has this length too, for the one feed-forward block that it calls shared.
    if fields.get("expert_count") and fields.get("expert_shared_feed_forward_length"):
        raise ForetellError("Granite's shared experts are not implemented")
    if not fields.get("rope.scaling.finetuned", True):  # which is what llama.cpp takes it to mean
        raise ForetellError("Granite without RoPE is not implemented for GGUF")
    routed = fields.experts("num_local_experts") if fields.get("expert_count") else {}
    return routed | fields.usual("granitemoe" if routed else "granite") | multipliers(fields)


FAMILY = Family(
    {"granite": granite, "granitemoe": granite},
    {"granite": _config, "granitemoe": _config},
    {"block_sparse_moe.router.layer": "ffn_gate_inp"},
    permuted=True,
)
