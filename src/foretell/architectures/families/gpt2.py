"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from dataclasses import replace

from foretell.architectures.description import (
    Attention,
    Description,
    FeedForward,
    Layer,
    Linear,
    Norm,
    Table,
)
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import REQUIRED, Config, Fields


def gpt2(model: Parts) -> Description:
    config, model = model.config, replace(model, prefix="transformer")
    if config.add_cross_attention:
        raise UnimplementedError("add_cross_attention")
    hidden, heads, inner = model.hidden, model.heads, model.size("n_inner", 4 * model.hidden)
    vocabulary, context = model.size("vocab_size"), model.size("n_positions")

    def norm(at: Parts, name: str) -> Norm:
        return Norm(f"{at.prefix}.{name}", hidden, config.layer_norm_epsilon, centered=True)

    def linear(at: Parts, name: str, outputs: int, inputs: int) -> Linear:
        return replace(at.linear(name, outputs, inputs, bias=True), transposed=True)

    def layer(at: Parts) -> Layer:
        scale = (hidden // heads) ** -0.5 if config.scale_attn_weights else 1.0
        mixer = Attention(
            before=norm(at, "ln_1"),
            inputs=(linear(at, "attn.c_attn", 3 * hidden, hidden),),
            output=linear(at, "attn.c_proj", hidden, hidden),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            score_scale=scale / (at.index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
        )
        feed_forward = FeedForward(
            before=norm(at, "ln_2"),
            inputs=(linear(at, "mlp.c_fc", inner, hidden),),
            output=linear(at, "mlp.c_proj", hidden, inner),
            activation=at.activation("activation_function"),
        )
        return Layer(mixer, feed_forward)

    return Description(
        embeddings=Table("transformer.wte", vocabulary, hidden),
        positions=Table("transformer.wpe", context, hidden),
        layers=tuple(layer(model.of_layer(index, "h")) for index in range(model.layer_count)),
        norm=norm(model, "ln_f"),
        head=Linear("lm_head", vocabulary, hidden),
        tied=bool(config.tie_word_embeddings),
        context=context,
    )


def _from_gguf(fields: Fields) -> Config:
    return {
        "model_type": "gpt2",
        "n_embd": fields.size("embedding_length"),
        "n_inner": fields.size("feed_forward_length"),
        "n_layer": fields.layers,
        "n_head": fields.size("attention.head_count"),
        "n_positions": fields.context,
        "layer_norm_epsilon": fields.get("attention.layer_norm_epsilon", REQUIRED),
    }


FAMILY = Family({"gpt2": gpt2}, {"gpt2": _from_gguf})
