"""OLMoE."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import Config, Fields


def olmoe(model: Parts) -> Description:
    if model.config.clip_qkv is not None:
        raise UnimplementedError("clip_qkv")

    def layer(at: Parts) -> Layer:
        experts = at.mixture(inner="intermediate_size", normalize=at.config.norm_topk_prob)
        mixer = at.attention(bias=at.config.attention_bias, **at.qk_norms(each_head=False))
        return Layer(mixer, experts)

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    return fields.usual("olmoe", clip_qkv=None, norm_topk_prob=False) | fields.experts()


FAMILY = Family({"olmoe": olmoe}, {"olmoe": _config})
