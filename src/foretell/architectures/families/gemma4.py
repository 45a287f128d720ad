"""Gemma 4, with per-layer inputs, shared keys or experts. The 12B is called "unified"."""

from dataclasses import replace

from foretell.architectures.description import (
    Attention,
    Description,
    FeedForward,
    Layer,
    Mixture,
    SideInput,
    Table,
)
from foretell.architectures.families import gemma
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import FULL, SLIDING, Config, Fields


def gemma4(model: Parts) -> Description:
    config = model.config
    owners = config.layer_types[: model.layer_count - config.num_kv_shared_layers]
    has_experts = getattr(config, "enable_moe_block", False)
    last_owner = {kind: index for index, kind in enumerate(owners)}

    def layer(at: Parts) -> Layer:
        shares = at.index >= len(owners)
        inner = at.size("intermediate_size") * (2 if shares and config.use_double_wide_mlp else 1)
        norms = {**at.qk_norms(), "value_norm": at.norm(None, at.head_dim)}
        usual = gemma.layer(at, inner, score_scale=1.0, **norms)
        mixer, dense = usual.mixer, usual.feed_forward
        assert isinstance(mixer, Attention)
        assert isinstance(dense, FeedForward)
        queries, keys, _ = mixer.inputs
        if shares:
            owner = last_owner[at.layer_type()]
            mixer = replace(mixer, inputs=(queries,), key_norm=None, shared_layer=owner)
        elif config.attention_k_eq_v and at.layer_type() == FULL:
            mixer = replace(mixer, inputs=(queries, keys, keys))
        feed_forward = _mixture(at, dense) if has_experts else dense
        return Layer(mixer, feed_forward, scale=at.vector("layer_scalar", 1))

    unused = frozenset(
        f"model.layers.{index}.self_attn.{name}"
        for index in range(len(owners), model.layer_count)
        for name in ("k_proj", "v_proj", "k_norm")
    )
    described = gemma.decoder(model, layer, unused=unused)
    has_layer_inputs = getattr(config, "hidden_size_per_layer_input", 0)
    return _with_layer_inputs(model, described) if has_layer_inputs else described


def _mixture(at: Parts, dense: FeedForward) -> Mixture:
    """The dense block becomes the shared expert."""
    return at.mixture(
        "",
        "router.proj",
        active="top_k_experts",
        act="hidden_activation",
        before=at.norm("pre_feedforward_layernorm_2"),
        router_norm=replace(at.norm(None), gain=at.hidden**-0.5),
        router_scales=at.vector("router.scale", at.hidden),
        expert_scales=at.vector("router.per_expert_scale", at.size("num_experts")),
        routed_after=at.norm("post_feedforward_layernorm_2"),
        shared=replace(dense, after=at.norm("post_feedforward_layernorm_1")),
        after=dense.after,
    )


def _with_layer_inputs(model: Parts, described: Description) -> Description:
    """Gemma 4's per-layer inputs: each layer ends by gating its own part of a second embedding."""
    hidden, width = model.hidden, model.size("hidden_size_per_layer_input")
    rows, total = model.size("vocab_size_per_layer_input"), width * model.layer_count
    if rows < described.head.outputs:
        raise UnimplementedError("a vocab_size_per_layer_input below vocab_size")

    def gated(index: int, layer: Layer) -> Layer:
        at = model.of_layer(index)
        gate = FeedForward(
            before=None,
            inputs=(at.linear("per_layer_input_gate", width, hidden),),
            output=at.linear("per_layer_projection", hidden, width),
            after=at.norm("post_per_layer_input_norm"),
            activation=at.activation("hidden_activation"),
            side_offset=index * width,
        )
        return replace(layer, side_gate=gate)

    # The projection's factor of hidden^-0.5 is folded into the norm's epsilon, and the sum's
    # factor of 2^-0.5 into both of its terms.
    norm = model.norm("per_layer_projection_norm", width)
    side = SideInput(
        Table("model.embed_tokens_per_layer", rows, total, (width / 2) ** 0.5),
        model.linear("per_layer_model_projection", total, hidden),
        replace(norm, epsilon=norm.epsilon * hidden, gain=0.5**0.5),
    )
    layers = tuple(gated(index, layer) for index, layer in enumerate(described.layers))
    return replace(described, side=side, layers=layers)


def _config(fields: Fields) -> Config:
    config = gemma.usual_config(fields, "gemma4_text", 6)
    full, sliding = map(config["layer_types"].index, (FULL, SLIDING))
    ropes = fields.ropes(1e6, 1e4) | {FULL: fields.proportional_rope(1e6)}
    if fields.get("expert_count"):
        config |= fields.experts()
        config["top_k_experts"] = config["num_experts_per_tok"]
    table = fields.tensors.get("per_layer_token_embd.weight")
    last = fields.size("feed_forward_length", layer=-1)
    kv_heads = fields.size("attention.head_count_kv", layer=full)
    wider = {"head_dim": fields.head_dim, "num_key_value_heads": kv_heads}
    return config | {
        "enable_moe_block": "top_k_experts" in config,
        "per_layer": {
            str(n): wider for n, kind in enumerate(config["layer_types"]) if kind == FULL
        },
        "rope_parameters": ropes,
        "head_dim": fields.size("attention.key_length_swa"),
        "num_key_value_heads": fields.size("attention.head_count_kv", layer=sliding),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in fields.tensors,
        "num_kv_shared_layers": fields.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": last != config["intermediate_size"],
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 1,
    }


_NAMES = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
FAMILY = Family(
    {"gemma4_text": gemma4, "gemma4_unified_text": gemma4},
    {"gemma4": _config},
    gemma.NAMES | _NAMES,
    multimodal=("gemma4", "gemma4_unified"),
    per_layer=("head_dim", "num_key_value_heads"),
)
