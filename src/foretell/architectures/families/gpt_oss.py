"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from foretell.architectures.description import Description, FeedForward, Layer, Linear
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import Config, Fields

_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # as the kernel has them


def _expert(usual: FeedForward) -> FeedForward:
    def own(part: Linear) -> Linear:
        assert part.expert
        expert = replace(part.expert, pairing="alternating" if part.expert.pairing else None)
        return replace(part, bias=True, transposed=True, expert=expert)

    inputs = tuple(map(own, usual.inputs))
    return replace(usual, inputs=inputs, output=own(usual.output), activation="clamped_swiglu")


def _layer(at: Parts) -> Layer:
    sinks = at.vector("self_attn.sinks", at.heads)
    mixer = at.attention(bias=at.config.attention_bias, window=at.window(), sinks=sinks)
    usual = at.mixture("mlp", "router", "num_local_experts", "intermediate_size", act=None)
    experts = tuple(map(_expert, usual.experts))
    return Layer(mixer, replace(usual, router=replace(usual.router, bias=True), experts=experts))


def gpt_oss(model: Parts) -> Description:
    for field, usual in _SWIGLU.items():
        if (value := getattr(model.config, field, usual)) != usual:
            raise UnimplementedError(f"{field}={value}")
    return model.decoder(_layer)


def _config(fields: Fields) -> Config:
    """Files have no key for YaRN's `truncate`, which the published models turn off."""
    rope = fields.rope(150_000.0) | {"truncate": False}
    config = fields.usual("gpt_oss", rope_parameters=rope) | fields.windows(2)
    return config | fields.experts("num_local_experts")


_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
}
FAMILY = Family({"gpt_oss": gpt_oss}, {"gpt-oss": _config}, _NAMES)
