"""Families whose feed-forward blocks are mixtures of experts."""

from dataclasses import replace

from foretell.architectures.description import Description, FeedForward, Layer, Mixture, Vector
from foretell.architectures.parts import Parts, UnimplementedError


def mixtral(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        sizes = at.size("num_local_experts"), at.size("intermediate_size")
        experts = at.mixture(
            "block_sparse_moe.experts", "block_sparse_moe.gate", *sizes, words=("w1", "w3", "w2")
        )
        return Layer(at.attention(window=at.uniform_window()), experts)

    return model.decoder(layer)


def granitemoe(model: Parts) -> Description:
    config, scale = model.config, model.config.residual_multiplier

    def layer(at: Parts) -> Layer:
        bias, score_scale = config.attention_bias, config.attention_multiplier
        experts = at.mixture(
            "block_sparse_moe.experts",
            "block_sparse_moe.router.layer",
            at.size("num_local_experts"),
            at.size("intermediate_size"),
            stacks=[f"block_sparse_moe.{side}_linear.weight" for side in ("input", "output")],
            scale=scale,
        )
        return Layer(at.attention(bias=bias, score_scale=score_scale, scale=scale), experts)

    return model.decoder(layer, config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def olmoe(model: Parts) -> Description:
    if model.config.clip_qkv is not None:
        raise UnimplementedError("clip_qkv")

    def layer(at: Parts) -> Layer:
        mixer = at.attention(bias=at.config.attention_bias, **at.qk_norms(each_head=False))
        sizes, normalize = (
            (at.size("num_experts"), at.size("intermediate_size")),
            at.config.norm_topk_prob,
        )
        return Layer(mixer, at.mixture("mlp.experts", "mlp.gate", *sizes, normalize=normalize))

    return model.decoder(layer)


def qwen_feed_forward(at: Parts) -> FeedForward | Mixture:
    """Of Qwen3's mixtures and their successors, some of which have a shared expert."""
    config = at.config
    is_skipped = (at.index + 1) % getattr(config, "decoder_sparse_step", 1)
    if is_skipped or at.index in getattr(config, "mlp_only_layers", ()) or not config.num_experts:
        return at.mlp()
    sizes = at.size("num_experts"), at.size("moe_intermediate_size")
    mixture = at.mixture(
        "mlp.experts", "mlp.gate", *sizes, normalize=getattr(config, "norm_topk_prob", True)
    )
    if config.model_type == "qwen3_moe":
        return mixture
    shared = at.gated_mlp("mlp.shared_expert", at.size("shared_expert_intermediate_size"))
    gate = replace(at.linear("mlp.shared_expert_gate", 1, at.hidden), precise=True)
    return replace(mixture, shared=replace(shared, before=mixture.before), shared_gate=gate)


def qwen3_moe(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        bias, window = at.config.attention_bias, at.uniform_window()
        return Layer(at.attention(bias=bias, window=window, **at.qk_norms()), qwen_feed_forward(at))

    return model.decoder(layer)


def gemma4_mixture(at: Parts, dense: FeedForward) -> Mixture:
    """The dense block becomes the shared expert."""
    count = at.size("num_experts")
    return at.mixture(
        "experts",
        "router.proj",
        count,
        at.size("moe_intermediate_size"),
        act="hidden_activation",
        active=at.size("top_k_experts"),
        before=at.norm("pre_feedforward_layernorm_2"),
        router_norm=replace(at.norm(None), gain=at.hidden**-0.5),
        router_scales=Vector(f"{at.prefix}.router.scale", (at.hidden,)),
        expert_scales=Vector(f"{at.prefix}.router.per_expert_scale", (count,)),
        routed_after=at.norm("post_feedforward_layernorm_2"),
        shared=replace(dense, after=at.norm("post_feedforward_layernorm_1")),
        after=dense.after,
    )
