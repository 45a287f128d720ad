"""Qwen3.5 and Qwen3-Next: a gated delta net in most layers, and gated attention in the rest.

Their rotation has three axes, which for text are equal.
"""

from dataclasses import replace

import numpy as np

from foretell.architectures.description import Attention, DeltaNet, Description, Head, Layer
from foretell.architectures.families import qwen3
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import FULL, Config, Fields

_TYPES = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next"}


def _attention(at: Parts) -> Attention:
    usual = at.attention(bias=at.config.attention_bias, rope=at.rope(partial=True), **at.qk_norms())
    queries = replace(usual.inputs[0], outputs=2 * usual.inputs[0].outputs)
    return replace(usual, inputs=(queries, *usual.inputs[1:]), gate="each_value")


def _interleaved(start: int, groups: int, widths: list[int]) -> list[list[int]]:
    """Where each of several parts lies, if each of `groups` holds its share of all of them."""
    places = start + np.arange(groups * sum(widths)).reshape(groups, -1)
    return [part.ravel().tolist() for part in np.split(places, np.cumsum(widths)[:-1], axis=1)]


def _delta_net(at: Parts) -> DeltaNet:
    if at.activation("hidden_act") != "silu":
        raise UnimplementedError(f"hidden_act={at.config.hidden_act}")
    key_heads, heads = (at.size(f"linear_num_{kind}_heads", most=1024) for kind in ("key", "value"))
    key_dim, dim = (at.size(f"linear_{kind}_head_dim", most=1024) for kind in ("key", "value"))
    channels, group = 2 * key_heads * key_dim + heads * dim, heads // key_heads
    is_next, is_gguf = at.config.model_type == "qwen3_next", getattr(at.config, "from_gguf", False)
    widths, order = {"qkv": channels, "b": heads, "a": heads, "z": heads * dim}, []
    if is_next:  # its projections are laid out by key head, and a GGUF file undoes that for one
        wide = channels + heads * dim
        widths = {"qkv": channels, "z": heads * dim} if is_gguf else {"qkvz": wide}
        widths["ba"] = 2 * heads
        parts = [channels, heads * dim] if is_gguf else [key_dim, key_dim, group * dim, group * dim]
        *mixed, gates = _interleaved(0, 1 if is_gguf else key_heads, parts)
        order = np.hstack([*mixed, *_interleaved(wide, key_heads, [group] * 2), gates]).tolist()
    before, at = at.norm("input_layernorm"), at.within("linear_attn")
    return DeltaNet(
        before=before,
        inputs=tuple(at.linear(f"in_proj_{n}", size, at.hidden) for n, size in widths.items()),
        output=at.linear("out_proj", at.hidden, heads * dim),
        convolution=at.vector("conv1d.weight", channels, 1, at.size("linear_conv_kernel_dim")),
        key_heads=key_heads,
        key_dim=key_dim,
        decay_rates=replace(at.vector("A_log", heads), logarithmic=True),
        decay_biases=at.vector("dt_bias", heads),
        norm=replace(at.norm("norm", dim), offset=0.0),
        tiled=is_gguf and not is_next and group > 1,
        order=tuple(order),
    )


def _layer(at: Parts, mixer: Attention | DeltaNet) -> Layer:
    if at.config.model_type == "qwen3_5_text":
        return Layer(mixer, at.mlp())
    shared = at.mlp("mlp.shared_expert", at.size("shared_expert_intermediate_size"))
    gate = at.linear("mlp.shared_expert_gate", 1, at.hidden, precise=True)
    return Layer(mixer, qwen3.feed_forward(at, shared=shared, shared_gate=gate))


def qwen3_5(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        attends = at.layer_type("linear_attention") == FULL
        return _layer(at, _attention(at) if attends else _delta_net(at))

    return replace(model, norm_offset=1.0).decoder(layer)


def multi_token_prediction(model: Parts, target: Description) -> Head:
    model = replace(model, norm_offset=1.0, prefix="mtp")
    at = replace(model.within("layers.0"), index=len(target.layers))
    layer = _layer(at, replace(_attention(at), rope=target.attentions[-1].rope))
    return Head(
        body=replace(target, layers=(layer,), norm=model.norm("norm"), tied=False),
        taps=(len(target.layers),),
        width=model.hidden,
        embedding_norm=model.norm("pre_fc_norm_embedding"),
        state_norm=model.norm("pre_fc_norm_hidden"),
        join=model.linear("fc", model.hidden, 2 * model.hidden),
        own_output=False,
    )


def _config(fields: Fields) -> Config:
    config, heads = fields.usual(_TYPES[fields.architecture]), fields.size("ssm.time_step_rank")
    if fields.architecture != "qwen35":
        shared = fields.size("expert_shared_feed_forward_length")
        config |= fields.experts() | {"shared_expert_intermediate_size": shared}
    return config | {
        "layer_types": fields.recurrent_layers("linear_attention", "ssm_out"),
        "from_gguf": True,  # the converter rearranges the delta net's heads
        "rope_parameters": fields.partial_rope(),
        "linear_conv_kernel_dim": fields.size("ssm.conv_kernel"),
        "linear_num_key_heads": fields.size("ssm.group_count"),
        "linear_key_head_dim": fields.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": fields.size("ssm.inner_size") // heads,
    }


_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
FAMILY = Family(
    dict.fromkeys(_TYPES.values(), qwen3_5),
    dict.fromkeys(_TYPES, _config),
    _NAMES,
    multimodal=("qwen3_5", "qwen3_5_moe"),
    own_head=multi_token_prediction,
)
