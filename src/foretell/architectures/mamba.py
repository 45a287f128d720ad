"""The Mamba-2 mixer, which families name and size in their own ways."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from foretell.architectures.description import Mamba
from foretell.architectures.parts import Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import Config, Fields

LAYER_TYPE = "linear_attention"
_GGUF_NAMES = {
    "in_proj": "ssm_in",
    "out_proj": "ssm_out",
    "conv1d.weight": "ssm_conv1d.weight",
    "conv1d.bias": "ssm_conv1d.bias",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "D": "ssm_d",
    "norm.weight": "ssm_norm.weight",
}


class MambaLayout(NamedTuple):
    """The name of a family's module, and those of its config's fields."""

    module: str
    heads: str
    head_dim: str
    groups: str
    key_dim: str
    taps: str
    activation: str
    bias: str
    convolution_bias: str

    def mixer(self, layer: Parts, **changes: Any) -> Mamba:
        at, config = layer.within(self.module), layer.config
        if at.activation(self.activation) != "silu":
            raise UnimplementedError(f"{self.activation}={getattr(config, self.activation)}")
        if list(config.time_step_limit) != [0, math.inf]:
            raise UnimplementedError("time_step_limit")
        heads, groups, key_dim = map(at.size, (self.heads, self.groups, self.key_dim))
        inner, bias = heads * at.size(self.head_dim), getattr(config, self.bias)
        channels = inner + 2 * groups * key_dim
        has_bias = getattr(config, self.convolution_bias)
        norm_shape = (groups, inner // groups) if getattr(config, "from_gguf", False) else (inner,)
        return Mamba(
            inputs=(at.linear("in_proj", inner + channels + heads, at.hidden, bias),),
            output=at.linear("out_proj", at.hidden, inner, bias),
            convolution=at.vector("conv1d.weight", channels, 1, at.size(self.taps)),
            convolution_bias=at.vector("conv1d.bias", channels) if has_bias else None,
            groups=groups,
            key_dim=key_dim,
            decay_rates=replace(at.vector("A_log", heads), logarithmic=True),
            time_biases=at.vector("dt_bias", heads),
            skips=at.vector("D", heads),
            norm_weights=at.vector("norm.weight", *norm_shape),
            norm_epsilon=at.norm(None).epsilon,
            **changes,
        )

    def gguf_config(self, fields: Fields) -> Config:
        heads = fields.size("ssm.time_step_rank")
        return {
            self.heads: heads,
            self.head_dim: fields.size("ssm.inner_size") // heads,
            self.groups: fields.size("ssm.group_count"),
            self.key_dim: fields.size("ssm.state_size"),
            self.taps: fields.size("ssm.conv_kernel"),
            self.activation: "silu",
            self.bias: fields.in_any_layer("ssm_in.bias"),
            self.convolution_bias: fields.in_any_layer("ssm_conv1d.bias"),
            "time_step_limit": [0, math.inf],
            "from_gguf": True,
        }

    @property
    def gguf_names(self) -> dict[str, str]:
        return {f"{self.module}.{own}": name for own, name in _GGUF_NAMES.items()}
