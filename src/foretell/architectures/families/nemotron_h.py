"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention, an MLP and experts."""

from dataclasses import replace
from typing import Any

from foretell.architectures import mamba
from foretell.architectures.description import Description, FeedForward, Layer, Mixture, Table
from foretell.architectures.parts import Family, Parts, UnimplementedError
from foretell.checkpoints.gguf.configs import FULL, Config, Fields

_WORDS = ("up_proj", "down_proj")
_MAMBA = mamba.MambaLayout(
    module="mixer",
    heads="mamba_num_heads",
    head_dim="mamba_head_dim",
    groups="n_groups",
    key_dim="ssm_state_size",
    taps="conv_kernel",
    activation="mamba_hidden_act",
    bias="use_bias",
    convolution_bias="use_conv_bias",
)


def _mlp(at: Parts, module: str, inner: str) -> FeedForward:
    act, bias, before = "mlp_hidden_act", at.config.mlp_bias, at.norm("norm")
    return at.mlp(module, at.size(inner), words=_WORDS, act=act, bias=bias, before=before)


def _mixture(at: Parts) -> Mixture:
    config, bias = at.config, at.config.mlp_bias
    if config.topk_group < config.n_group:
        raise UnimplementedError("topk_group")
    width = at.size("moe_latent_size", at.hidden)
    latent: dict[str, Any] = {
        "latent_in": at.linear("mixer.fc1_latent_proj", width, at.hidden, bias),
        "latent_out": at.linear("mixer.fc2_latent_proj", at.hidden, width, bias),
    }
    return at.mixture(
        "mixer",
        count="n_routed_experts",
        words=_WORDS,
        stacks=("experts.up_proj", "experts.down_proj"),
        act="mlp_hidden_act",
        width=width,
        before=at.norm("norm"),
        sigmoid=True,
        normalize=config.norm_topk_prob,
        epsilon=1e-20,
        biases=at.vector("mixer.gate.e_score_correction_bias", at.size("n_routed_experts")),
        routed_scale=config.routed_scaling_factor,
        shared=_mlp(at, "mixer.shared_experts", "moe_shared_expert_intermediate_size"),
        **(latent if config.moe_latent_size else {}),
    )


def _layer(at: Parts) -> Layer:
    kind, before = at.layer_type(mamba.LAYER_TYPE, "mlp", "moe"), at.norm("norm")
    if kind == FULL:
        return Layer(at.attention("mixer", before=before, rope=None), None)
    if kind == mamba.LAYER_TYPE:
        return Layer(_MAMBA.mixer(at, before=before), None)
    return Layer(None, _mixture(at) if kind == "moe" else _mlp(at, "mixer", "intermediate_size"))


def nemotron_h(model: Parts) -> Description:
    model = replace(model, epsilon_field="layer_norm_epsilon")
    embeddings = Table("model.embeddings", model.size("vocab_size"), model.hidden)
    return model.decoder(_layer, embeddings=embeddings, norm=model.norm("norm_f"))


def _config(fields: Fields) -> Config:
    def kind_of(layer: int) -> str:
        kinds = {"ssm_in": mamba.LAYER_TYPE, "attn_q": FULL, "ffn_gate_inp": "moe"}
        found = (kinds[name] for name in kinds if f"blk.{layer}.{name}.weight" in fields.tensors)
        return next(found, "mlp")

    config = fields.usual("nemotron_h") | _MAMBA.gguf_config(fields)
    if fields.in_any_layer("ffn_gate_inp.weight"):
        config |= fields.experts("n_routed_experts") | {
            "moe_shared_expert_intermediate_size": fields.size("expert_shared_feed_forward_length"),
            "moe_latent_size": fields.get("moe_latent_size") or None,
            "norm_topk_prob": fields.get("expert_weights_norm", False),
            "routed_scaling_factor": fields.get("expert_weights_scale") or 1.0,
            "n_group": fields.get("expert_group_count", 1),
            "topk_group": fields.get("expert_group_used_count", 1),
        }
    return config | {
        "layer_types": [*map(kind_of, range(fields.layers))],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mlp_hidden_act": "relu2",
        "mlp_bias": fields.in_any_layer("ffn_up.bias"),
    }


_NAMES = {
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    **{f"mixer.{each}_proj": f"attn_{each}" for each in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{each}_proj": f"ffn_{each}" for each in ("up", "down")},
    **{f"mixer.shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in ("up", "down")},
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **_MAMBA.gguf_names,
}
_CONFIGS = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _config)
FAMILY = Family({"nemotron_h": nemotron_h}, _CONFIGS, _NAMES, permuted=True)
