"""Each family of models, as a function from its config to a description."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from foretell.architectures import hybrids, mixtures
from foretell.architectures.description import (
    Attention,
    Description,
    FeedForward,
    Layer,
    Linear,
    Norm,
    SideInput,
    Table,
)
from foretell.architectures.parts import FULL, Parts, UnimplementedError
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core.errors import UnsupportedModelError, explained


def llama(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        return Layer(at.attention(bias=at.config.attention_bias), at.mlp(bias=at.config.mlp_bias))

    return model.decoder(layer)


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


def qwen2(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        return Layer(at.attention(bias=True, output_bias=False, window=at.window()), at.mlp())

    return model.decoder(layer)


def qwen3(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        mixer = at.attention(bias=at.config.attention_bias, window=at.window(), **at.qk_norms())
        return Layer(mixer, at.mlp())

    return model.decoder(layer)


def smollm3(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        rope = at.rope() if at.config.no_rope_layers[at.index] else None  # 1 means with RoPE
        mixer = at.attention(bias=at.config.attention_bias, window=at.window(), rope=rope)
        return Layer(mixer, at.mlp(bias=at.config.mlp_bias))

    return model.decoder(layer)


def granite(model: Parts) -> Description:
    config, scale = model.config, model.config.residual_multiplier

    def layer(at: Parts) -> Layer:
        bias, score_scale = config.attention_bias, config.attention_multiplier
        mixer = at.attention(bias=bias, score_scale=score_scale, scale=scale)
        return Layer(mixer, at.mlp(bias=config.mlp_bias, scale=scale))

    return model.decoder(layer, config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def phi3(model: Parts) -> Description:
    def fused(at: Parts, name: str, parts: tuple[Linear, ...]) -> tuple[Linear]:
        return (at.linear(name, sum(part.outputs for part in parts), at.hidden),)

    def layer(at: Parts) -> Layer:
        mixer, mlp = at.attention(window=at.uniform_window(), rope=at.rope(partial=True)), at.mlp()
        return Layer(
            replace(mixer, inputs=fused(at, "self_attn.qkv_proj", mixer.inputs)),
            replace(mlp, inputs=fused(at, "mlp.gate_up_proj", mlp.inputs)),
        )

    return model.decoder(layer)


def _olmo_layer(at: Parts, window: int = 0) -> Layer:
    mixer = at.attention(
        bias=at.config.attention_bias,
        window=window,
        before=None,
        after=at.norm("post_attention_layernorm"),
        **at.qk_norms(each_head=False),
    )
    return Layer(mixer, at.mlp(before=None, after=at.norm("post_feedforward_layernorm")))


def olmo2(model: Parts) -> Description:
    return model.decoder(_olmo_layer)


def olmo3(model: Parts) -> Description:
    return model.decoder(lambda at: _olmo_layer(at, at.window()))


def gemma_layer(at: Parts, widen: int = 1, **changes: Any) -> Layer:
    after = at.norm("post_attention_layernorm")
    mixer = at.attention(bias=at.config.attention_bias, window=at.window(), after=after, **changes)
    before, after = (at.norm(f"{when}_feedforward_layernorm") for when in ("pre", "post"))
    return Layer(mixer, at.mlp(act="hidden_activation", widen=widen, before=before, after=after))


def _gemma(model: Parts, layer: Callable[[Parts], Layer]) -> Description:
    if model.config.use_bidirectional_attention not in (None, False, "vision"):
        raise UnimplementedError("use_bidirectional_attention")
    cap = model.config.final_logit_softcapping or 0.0
    return model.decoder(layer, model.hidden**0.5, logit_cap=cap)


def gemma2(model: Parts) -> Description:
    scale, cap = model.config.query_pre_attn_scalar**-0.5, model.config.attn_logit_softcapping
    return _gemma(
        replace(model, norm_offset=1.0),
        lambda at: gemma_layer(at, score_scale=scale, score_cap=cap or 0.0),
    )


def gemma3(model: Parts) -> Description:
    """Its config has `attn_logit_softcapping` too, which transformers does not apply."""
    scale = model.config.query_pre_attn_scalar**-0.5
    return _gemma(
        replace(model, norm_offset=1.0),
        lambda at: gemma_layer(at, score_scale=scale, **at.qk_norms()),
    )


def gemma4(model: Parts) -> Description:
    config = model.config
    owners = config.layer_types[: model.layer_count - config.num_kv_shared_layers]
    last_owner = {kind: index for index, kind in enumerate(owners)}

    def layer(at: Parts) -> Layer:
        shares = at.index >= len(owners)
        widen = 2 if shares and config.use_double_wide_mlp else 1
        norms = {**at.qk_norms(), "value_norm": at.norm(None, at.head_dim)}
        usual = gemma_layer(at, widen, score_scale=1.0, **norms)
        mixer, dense, (queries, keys, _) = usual.mixer, usual.feed_forward, usual.mixer.inputs
        assert isinstance(mixer, Attention)
        assert isinstance(dense, FeedForward)
        if shares:
            owner = last_owner[at.layer_type]
            mixer = replace(mixer, inputs=(queries,), key_norm=None, shared_layer=owner)
        elif config.attention_k_eq_v and at.layer_type == FULL:
            mixer = replace(mixer, inputs=(queries, keys, keys))
        feed_forward = mixtures.gemma4_mixture(at, dense) if config.enable_moe_block else dense
        return Layer(mixer, feed_forward, scale=at.vector("layer_scalar"))

    unused = frozenset(
        f"model.layers.{index}.self_attn.{name}"
        for index in range(len(owners), model.layer_count)
        for name in ("k_proj", "v_proj", "k_norm")
    )
    described = replace(_gemma(model, layer), unused=unused)
    return _with_layer_inputs(model, described) if config.hidden_size_per_layer_input else described


def _with_layer_inputs(model: Parts, described: Description) -> Description:
    """Gemma 4's per-layer inputs: each layer ends by gating its own part of a second embedding."""
    hidden, width = model.hidden, model.size("hidden_size_per_layer_input")
    rows, total = model.size("vocab_size_per_layer_input"), width * model.layer_count
    if rows < described.head.outputs:
        raise UnimplementedError("a vocab_size_per_layer_input below vocab_size")

    def gate(at: Parts) -> FeedForward:
        return FeedForward(
            before=None,
            inputs=(at.linear("per_layer_input_gate", width, hidden),),
            output=at.linear("per_layer_projection", hidden, width),
            after=at.norm("post_per_layer_input_norm"),
            activation=at.activation("hidden_activation"),
            side_offset=at.index * width,
        )

    # The projection's factor of hidden^-0.5 is folded into the norm's epsilon, and the sum's
    # factor of 2^-0.5 into both of its terms.
    norm = model.norm("per_layer_projection_norm", width)
    side = SideInput(
        Table("model.embed_tokens_per_layer", rows, total, (width / 2) ** 0.5),
        model.linear("per_layer_model_projection", total, hidden),
        replace(norm, epsilon=norm.epsilon * hidden, gain=0.5**0.5),
    )
    layers = tuple(
        replace(layer, side_gate=gate(model.of_layer(index)))
        for index, layer in enumerate(described.layers)
    )
    return replace(described, side=side, layers=layers)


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


FAMILIES: Mapping[str, Callable[[Parts], Description]] = {
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gpt2": gpt2,
    "granite": granite,
    "granitemoe": mixtures.granitemoe,
    "lfm2": hybrids.lfm2,
    "lfm2_moe": hybrids.lfm2,
    "llama": llama,
    "ministral": ministral,
    "ministral3": ministral3,
    "mistral": mistral,
    "mixtral": mixtures.mixtral,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "olmoe": mixtures.olmoe,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": hybrids.qwen3_5,
    "qwen3_5_text": hybrids.qwen3_5,
    "qwen3_moe": mixtures.qwen3_moe,
    "qwen3_next": hybrids.qwen3_5,
    "smollm3": smollm3,
}
MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")  # run as text models
HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def describe(
    checkpoint: Checkpoint | GgufCheckpoint, wanted_context: int | None = None
) -> Description:
    """Raises UnsupportedModelError unless the engine implements all that the config asks for."""
    origin = "config.json" if isinstance(checkpoint, Checkpoint) else "the metadata"
    with explained(f"{origin} of {checkpoint.name} is damaged"):
        try:
            return _describe(checkpoint, wanted_context)
        except UnimplementedError as missing:
            raise UnsupportedModelError(
                f"the native back end does not implement {missing}, which {checkpoint.name} uses"
            ) from None


def _describe(checkpoint: Checkpoint | GgufCheckpoint, wanted_context: int | None) -> Description:
    whole = checkpoint.config
    config = whole.text_config if whole.model_type in MULTIMODAL else whole
    if config.model_type not in FAMILIES:
        raise UnimplementedError(f"the architecture {config.model_type}")
    if checkpoint.quantization:
        raise UnimplementedError(f"{checkpoint.quantization} weights")
    for name in whole.architectures or ():
        if not name.endswith(HEADS):
            raise UnimplementedError(f"the architecture {name}")
    if not getattr(config, "is_causal", True):
        raise UnimplementedError("is_causal")
    varying = {"head_dim", "num_key_value_heads"} if config.model_type == "gemma4_text" else set()
    if set(config.per_layer_attributes or ()) - varying:
        raise UnimplementedError("per_layer_config")
    described = FAMILIES[config.model_type](Parts(config, wanted_context))
    return replace(described, tied=bool(whole.tie_word_embeddings))
