"""Mistral, Ministral, Ministral 3 and Mixtral."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def mistral(model: Parts) -> Description:
    return model.decoder(lambda at: Layer(at.attention(window=at.uniform_window()), at.mlp()))


def ministral(model: Parts) -> Description:
    return model.decoder(lambda at: Layer(at.attention(window=at.window()), at.mlp()))


def ministral3(model: Parts) -> Description:
    growth = model.config.rope_parameters["llama_4_scaling_beta"]
    period = model.config.rope_parameters["original_max_position_embeddings"]

    def layer(at: Parts) -> Layer:
        mixer = at.attention(window=at.uniform_window(), growth=growth, growth_period=period)
        return Layer(mixer, at.mlp())

    return model.decoder(layer)


def mixtral(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        count, inner = "num_local_experts", "intermediate_size"
        experts = at.mixture("block_sparse_moe", count=count, inner=inner, words=("w1", "w3", "w2"))
        return Layer(at.attention(window=at.uniform_window()), experts)

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    if not (beta := fields.get("attention.temperature_scale")):
        return fields.usual("llama")
    growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": fields.trained}
    return fields.usual("ministral3", sliding_window=None, rope_parameters=fields.rope() | growth)


FAMILY = Family(
    {"mistral": mistral, "ministral": ministral, "ministral3": ministral3, "mixtral": mixtral},
    {"mistral3": _config},
    permuted=True,
    multimodal=("mistral3",),
)
