"""Granite 4: Mamba-2 in most layers or in none, and experts or none beside a shared block."""

from dataclasses import replace

from foretell.architectures import mamba
from foretell.architectures.description import Description, FeedForward, Layer, Mixer
from foretell.architectures.families import granite
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import FULL, Config, Fields

_MAMBA = mamba.MambaLayout(
    module="mamba",
    heads="mamba_n_heads",
    head_dim="mamba_d_head",
    groups="mamba_n_groups",
    key_dim="mamba_d_state",
    taps="mamba_d_conv",
    activation="hidden_act",
    bias="mamba_proj_bias",
    convolution_bias="mamba_conv_bias",
)


def _mixer(at: Parts) -> Mixer:
    config = at.config
    if at.layer_type(mamba.LAYER_TYPE) != FULL:
        return _MAMBA.mixer(at, before=at.norm("input_layernorm"))
    return at.attention(
        bias=config.attention_bias,
        score_scale=config.attention_multiplier,
        rope=at.rope() if config.position_embedding_type == "rope" else None,
    )


def _shared(at: Parts) -> FeedForward:
    inner = at.size("shared_intermediate_size")
    if getattr(at.config, "from_gguf", False):  # the converter takes the gate and the rest apart
        return at.mlp("shared_mlp" if at.config.num_local_experts else "mlp", inner)
    usual = at.mlp("shared_mlp", inner, words=("input_linear", "output_linear"))
    return replace(usual, inputs=(replace(usual.inputs[0], outputs=2 * inner),))


def granite_hybrid(model: Parts) -> Description:
    config, scale = model.config, model.config.residual_multiplier

    def layer(at: Parts) -> Layer:
        shared = _shared(at)
        block = granite.experts(at, shared=shared) if config.num_local_experts else shared
        return Layer(replace(_mixer(at), scale=scale), replace(block, scale=scale))

    return model.decoder(layer, config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def _config(fields: Fields) -> Config:
    config = fields.usual("granitemoehybrid", num_local_experts=0) | granite.multipliers(fields)
    if fields.get("expert_count"):
        config |= fields.experts("num_local_experts")
    shared = fields.size("expert_shared_feed_forward_length", config["intermediate_size"])
    return (
        config
        | _MAMBA.gguf_config(fields)
        | {
            "layer_types": fields.recurrent_layers(mamba.LAYER_TYPE, "ssm_in"),
            "shared_intermediate_size": shared,
            "attention_bias": fields.in_any_layer("attn_q.bias"),
            # llama.cpp takes this key to mean whether there is RoPE at all.
            "position_embedding_type": "rope" if fields.get("rope.scaling.finetuned", 1) else None,
            "rope_parameters": fields.partial_rope(),
        }
    )


_NAMES = {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    **{f"shared_mlp.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    **_MAMBA.gguf_names,
}
FAMILY = Family(
    {"granitemoehybrid": granite_hybrid}, {"granitehybrid": _config}, _NAMES, permuted=True
)
