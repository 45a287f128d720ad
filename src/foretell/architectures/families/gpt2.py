"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from dataclasses import replace

from foretell.architectures.description import Attention, Description, FeedForward, Layer, Table
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import REQUIRED, Config, Fields


def _layer(at: Parts) -> Layer:
    hidden, heads, inner = at.hidden, at.heads, at.size("n_inner", 4 * at.hidden)
    scale = (hidden // heads) ** -0.5 if at.config.scale_attn_weights else 1.0
    mixer = Attention(
        before=at.norm("ln_1"),
        inputs=(at.linear("attn.c_attn", 3 * hidden, hidden, bias=True, transposed=True),),
        output=at.linear("attn.c_proj", hidden, hidden, bias=True, transposed=True),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        score_scale=scale / (at.index + 1 if at.config.scale_attn_by_inverse_layer_idx else 1),
    )
    feed_forward = FeedForward(
        before=at.norm("ln_2"),
        inputs=(at.linear("mlp.c_fc", inner, hidden, bias=True, transposed=True),),
        output=at.linear("mlp.c_proj", hidden, inner, bias=True, transposed=True),
        activation=at.activation("activation_function"),
    )
    return Layer(mixer, feed_forward)


def gpt2(model: Parts) -> Description:
    if model.config.add_cross_attention:
        raise UnimplementedError("add_cross_attention")
    model = replace(model, prefix="transformer", stack="h")
    model = replace(model, epsilon_field="layer_norm_epsilon", centered=True)
    tokens = Table("transformer.wte", model.size("vocab_size"), model.hidden)
    places = Table("transformer.wpe", model.size("max_position_embeddings"), model.hidden)
    return model.decoder(_layer, embeddings=tokens, positions=places, norm=model.norm("ln_f"))


def _config(fields: Fields) -> Config:
    return {
        "model_type": "gpt2",
        "hidden_size": fields.size("embedding_length"),
        "n_inner": fields.size("feed_forward_length"),
        "num_hidden_layers": fields.layers,
        "num_attention_heads": fields.size("attention.head_count"),
        "max_position_embeddings": fields.context,
        "layer_norm_epsilon": fields.get("attention.layer_norm_epsilon", REQUIRED),
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
    }


_NAMES = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
FAMILY = Family({"gpt2": gpt2}, {"gpt2": _config}, _NAMES)
