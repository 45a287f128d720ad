"""LFM2, dense and with experts: short convolutions in most layers, and attention in the rest."""

from dataclasses import replace

from foretell.architectures.description import Description, Layer, Mixer, ShortConv
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields
from foretell.core.errors import ForetellError

WORDS = ("w1", "w3", "w2")


def short_conv(at: Parts) -> ShortConv:
    hidden, bias = at.hidden, at.config.conv_bias
    return ShortConv(
        before=at.norm("operator_norm"),
        inputs=(at.linear("conv.in_proj", 3 * hidden, hidden, bias),),
        output=at.linear("conv.out_proj", hidden, hidden, bias),
        convolution=at.vector("conv.conv.weight", hidden, 1, at.size("conv_L_cache")),
        convolution_bias=at.vector("conv.conv.bias", hidden) if bias else None,
    )


def _mixer(at: Parts) -> Mixer:
    if at.layer_type("conv") == "conv":
        return short_conv(at)
    return at.attention(
        before=at.norm("operator_norm"),
        output=at.linear("self_attn.out_proj", at.hidden, at.heads * at.head_dim),
        query_norm=at.norm("self_attn.q_layernorm", at.head_dim),
        key_norm=at.norm("self_attn.k_layernorm", at.head_dim),
    )


def _layer(at: Parts) -> Layer:
    config, before, inner = at.config, at.norm("ffn_norm"), at.size("intermediate_size")
    if config.model_type == "lfm2_moe" and at.index >= config.num_dense_layers:
        biases = at.vector("feed_forward.expert_bias", at.size("num_experts"))
        experts = at.mixture(
            "feed_forward",
            words=WORDS,
            act=None,
            before=before,
            sigmoid=True,
            epsilon=1e-6,
            normalize=config.norm_topk_prob,
            biases=biases if config.use_expert_bias else None,
            routed_scale=config.routed_scaling_factor,
        )
        return Layer(_mixer(at), experts)
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        inner = int(2 * inner / 3)
        if config.block_ffn_dim_multiplier is not None:
            inner = int(config.block_ffn_dim_multiplier * inner)
            inner += -inner % at.size("block_multiple_of")
    return Layer(_mixer(at), at.mlp("feed_forward", inner, words=WORDS, act=None, before=before))


def lfm2(model: Parts) -> Description:
    model = replace(model, epsilon_field="norm_eps")
    return model.decoder(_layer, norm=model.norm("embedding_norm"))


def _config(fields: Fields) -> Config:
    is_dense = fields.architecture == "lfm2"
    if is_dense and fields.get("attention.sliding_window"):
        raise ForetellError("LFM2 with a sliding window is not implemented")
    config = fields.usual("lfm2") if is_dense else fields.usual("lfm2_moe") | fields.experts()
    return config | {
        "layer_types": fields.recurrent_layers("conv", "shortconv.conv"),
        "num_dense_layers": fields.get("leading_dense_block_count", 0),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": fields.size("shortconv.l_cache"),
        **dict.fromkeys(("block_auto_adjust_ff_dim", "conv_bias"), False),
        **dict.fromkeys(("norm_topk_prob", "use_expert_bias"), True),
        "routed_scaling_factor": 1.0,
    }


NAMES = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "conv.conv.weight": "shortconv.conv.weight",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
FAMILY = Family({"lfm2": lfm2, "lfm2_moe": lfm2}, {"lfm2": _config, "lfm2moe": _config}, NAMES)
