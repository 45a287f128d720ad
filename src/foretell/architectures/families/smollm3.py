"""SmolLM3, in which some layers have no RoPE."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def smollm3(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        rope = at.rope() if at.config.no_rope_layers[at.index] else None  # 1 means with RoPE
        mixer = at.attention(bias=at.config.attention_bias, window=at.window(), rope=rope)
        return Layer(mixer, at.mlp(bias=at.config.mlp_bias))

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    return fields.usual("smollm3", no_rope_layers=[(n + 1) % 4 for n in range(fields.layers)])


FAMILY = Family({"smollm3": smollm3}, {"smollm3": _config}, permuted=True)
