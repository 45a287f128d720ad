"""Qwen3, dense and with experts."""

from typing import Any

from foretell.architectures.description import Description, FeedForward, Layer, Mixture
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def feed_forward(at: Parts, **changes: Any) -> FeedForward | Mixture:
    """`changes` are for the layers that have experts."""
    config = at.config
    is_skipped = (at.index + 1) % getattr(config, "decoder_sparse_step", 1)
    if is_skipped or at.index in getattr(config, "mlp_only_layers", ()) or not config.num_experts:
        return at.mlp()
    return at.mixture(normalize=getattr(config, "norm_topk_prob", True), **changes)


def qwen3(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        is_dense = at.config.model_type == "qwen3"
        window = at.window() if is_dense else at.uniform_window()
        mixer = at.attention(bias=at.config.attention_bias, window=window, **at.qk_norms())
        return Layer(mixer, at.mlp() if is_dense else feed_forward(at))

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    if fields.architecture == "qwen3":
        return fields.usual("qwen3")
    return fields.usual("qwen3_moe", norm_topk_prob=True) | fields.experts()


FAMILY = Family({"qwen3": qwen3, "qwen3_moe": qwen3}, {"qwen3": _config, "qwen3moe": _config})
