"""OLMoE."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts, UnimplementedError


def olmoe(model: Parts) -> Description:
    if model.config.clip_qkv is not None:
        raise UnimplementedError("clip_qkv")

    def layer(at: Parts) -> Layer:
        experts = at.mixture(inner="intermediate_size", normalize=at.config.norm_topk_prob)
        mixer = at.attention(bias=at.config.attention_bias, **at.qk_norms(each_head=False))
        return Layer(mixer, experts)

    return model.decoder(layer)


FAMILY = Family({"olmoe": olmoe}, {"olmoe": lambda f: f.usual("olmoe") | f.experts()})
