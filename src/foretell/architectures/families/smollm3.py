"""SmolLM3, in which some layers have no RoPE."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts


def smollm3(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        rope = at.rope() if at.config.no_rope_layers[at.index] else None  # 1 means with RoPE
        mixer = at.attention(bias=at.config.attention_bias, window=at.window(), rope=rope)
        return Layer(mixer, at.mlp(bias=at.config.mlp_bias))

    return model.decoder(layer)


FAMILY = Family({"smollm3": smollm3}, {"smollm3": lambda f: f.usual("smollm3")}, permuted=True)
