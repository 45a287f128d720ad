"""Families in which most layers are recurrent, and the rest attend."""

from dataclasses import replace

import numpy as np

from foretell.architectures.description import (
    Attention,
    DeltaNet,
    Description,
    FeedForward,
    Layer,
    Mixture,
    ShortConv,
    Vector,
)
from foretell.architectures.mixtures import qwen_feed_forward
from foretell.architectures.parts import FULL, Parts, UnimplementedError

_LFM2_WORDS = ("w1", "w3", "w2")


def _is_recurrent(at: Parts, kind: str) -> bool:
    if (own := at.config.layer_types[at.index]) not in (kind, FULL):
        raise UnimplementedError(f"layer_types={own}")
    return bool(own == kind)


def gated_attention(at: Parts) -> Attention:
    usual = at.attention(bias=at.config.attention_bias, rope=at.rope(partial=True), **at.qk_norms())
    queries, *others = usual.inputs
    return replace(
        usual, inputs=(replace(queries, outputs=2 * queries.outputs), *others), gated=True
    )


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
        widths = ({"qkv": channels, "z": heads * dim} if is_gguf else {"qkvz": wide}) | {
            "ba": 2 * heads
        }
        parts = [channels, heads * dim] if is_gguf else [key_dim, key_dim, group * dim, group * dim]
        *mixed, gates = _interleaved(0, 1 if is_gguf else key_heads, parts)
        order = [
            at
            for part in (*mixed, *_interleaved(wide, key_heads, [group] * 2), gates)
            for at in part
        ]
    module = f"{at.prefix}.linear_attn"
    return DeltaNet(
        before=at.norm("input_layernorm"),
        inputs=tuple(
            at.linear(f"linear_attn.in_proj_{name}", size, at.hidden)
            for name, size in widths.items()
        ),
        output=at.linear("linear_attn.out_proj", at.hidden, heads * dim),
        convolution=Vector(
            f"{module}.conv1d.weight", (channels, 1, at.size("linear_conv_kernel_dim"))
        ),
        key_heads=key_heads,
        key_dim=key_dim,
        decay_rates=Vector(f"{module}.A_log", (heads,), logarithmic=True),
        decay_biases=Vector(f"{module}.dt_bias", (heads,)),
        norm=replace(at.norm("linear_attn.norm", dim), offset=0.0),
        tiled=is_gguf and not is_next and group > 1,
        order=tuple(order),
    )


def qwen3_5(model: Parts) -> Description:
    """With its mixtures, and Qwen3-Next. Its rotation has three axes, which for text are equal."""

    def layer(at: Parts) -> Layer:
        mixer = _delta_net(at) if _is_recurrent(at, "linear_attention") else gated_attention(at)
        is_dense = at.config.model_type == "qwen3_5_text"
        return Layer(mixer, at.mlp() if is_dense else qwen_feed_forward(at))

    return replace(model, norm_offset=1.0).decoder(layer)


def _lfm2_mixer(at: Parts) -> ShortConv | Attention:
    hidden, before, bias = at.hidden, at.norm("operator_norm"), at.config.conv_bias
    if _is_recurrent(at, "conv"):
        return ShortConv(
            before=before,
            inputs=(at.linear("conv.in_proj", 3 * hidden, hidden, bias),),
            output=at.linear("conv.out_proj", hidden, hidden, bias),
            convolution=Vector(
                f"{at.prefix}.conv.conv.weight", (hidden, 1, at.size("conv_L_cache"))
            ),
            convolution_bias=Vector(f"{at.prefix}.conv.conv.bias", (hidden,)) if bias else None,
        )
    return at.attention(
        before=before,
        output=at.linear("self_attn.out_proj", hidden, at.heads * at.head_dim),
        query_norm=at.norm("self_attn.q_layernorm", at.head_dim),
        key_norm=at.norm("self_attn.k_layernorm", at.head_dim),
    )


def _lfm2_feed_forward(at: Parts) -> FeedForward | Mixture:
    config, before, inner = at.config, at.norm("ffn_norm"), at.size("intermediate_size")
    if config.model_type == "lfm2_moe" and at.index >= config.num_dense_layers:
        count = at.size("num_experts")
        return at.mixture(
            "feed_forward.experts",
            "feed_forward.gate",
            count,
            at.size("moe_intermediate_size"),
            words=_LFM2_WORDS,
            act="",
            before=before,
            sigmoid=True,
            normalize=config.norm_topk_prob,
            biases=Vector(f"{at.prefix}.feed_forward.expert_bias", (count,))
            if config.use_expert_bias
            else None,
            routed_scale=config.routed_scaling_factor,
        )
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        inner = int(2 * inner / 3)
        if config.block_ffn_dim_multiplier is not None:
            inner = int(config.block_ffn_dim_multiplier * inner)
            inner += -inner % at.size("block_multiple_of")
    return replace(at.gated_mlp("feed_forward", inner, _LFM2_WORDS, act=""), before=before)


def lfm2(model: Parts) -> Description:
    model = replace(model, epsilon_field="norm_eps")
    return model.decoder(
        lambda at: Layer(_lfm2_mixer(at), _lfm2_feed_forward(at)), norm=model.norm("embedding_norm")
    )
