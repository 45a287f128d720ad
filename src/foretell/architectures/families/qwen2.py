"""Qwen2 and Qwen2.5."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts


def qwen2(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        return Layer(at.attention(bias=True, output_bias=False, window=at.window()), at.mlp())

    return model.decoder(layer)


FAMILY = Family({"qwen2": qwen2}, {"qwen2": lambda fields: fields.usual("qwen2")})
