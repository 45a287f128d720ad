"""What a config means to the engine, and whether the engine implements all of it."""

from dataclasses import dataclass
from typing import Any

from foretell.backends.native import rope
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.core import checks
from foretell.core.errors import UnsupportedModelError, explained

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head"

# The engine's matrices, each made of these modules of a layer, one below the other.
FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def in_layer(index: int, module: str) -> str:
    return f"model.layers.{index}.{module}"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    context: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rotation: rope.Rotation
    windows: tuple[int, ...]  # for each layer; 0 sees everything
    biased: frozenset[str]  # keys of FUSED
    qk_norm: bool
    tied: bool

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Architecture":
        with explained(f"config.json of {checkpoint.name} is damaged"):
            if missing := _unimplemented(checkpoint):
                raise UnsupportedModelError(
                    f"the native back end does not implement {missing}, "
                    f"which {checkpoint.name} uses"
                )
            return _read(checkpoint.config)

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of every linear module, by its name in the checkpoint."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            "qkv": [(queries, self.hidden), (keys, self.hidden), (keys, self.hidden)],
            "output": [(self.hidden, queries)],
            "gate_up": [(self.inner, self.hidden)] * 2,
            "down": [(self.hidden, self.inner)],
        }
        return {HEAD: (self.vocab_size, self.hidden)} | {
            in_layer(index, module): shape
            for index in range(len(self.windows))
            for role, modules in FUSED.items()
            for module, shape in zip(modules, shapes[role], strict=True)
        }


def _unimplemented(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if config.model_type not in FAMILIES:
        return f"the architecture {config.model_type}"
    if checkpoint.quantization:
        return f"{checkpoint.quantization} weights"
    for name in config.architectures or ():
        if not name.endswith("ForCausalLM"):
            return f"the architecture {name}"
    rotary = config.rope_parameters
    implemented = {
        "hidden_act": config.hidden_act in ("silu", "swish"),
        f"rope_type={rotary['rope_type']}": rotary["rope_type"] in rope.KINDS,
        "partial_rotary_factor": rotary.get("partial_rotary_factor", 1) == 1,
        "is_causal": getattr(config, "is_causal", True),
        "per_layer_config": not config.to_dict().get("per_layer_config"),
        "layer_types": {*_layer_types(config)} <= {"full_attention", "sliding_attention"},
    }
    return next((field for field, fine in implemented.items() if not fine), None)


def _layer_types(config: Any) -> list[str]:
    if config.model_type.startswith("qwen"):
        return list(config.layer_types)
    slides = config.model_type == "mistral" and config.sliding_window
    return ["sliding_attention" if slides else "full_attention"] * int(config.num_hidden_layers)


def _read(config: Any) -> Architecture:
    def size(field: str, default: int | None = None) -> int:
        return checks.integer(f"{field} in config.json", getattr(config, field, default), 1, 2**30)

    family = config.model_type
    biased = {"qkv"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.attention_bias:
        biased |= {"qkv", "output"}
    if family == "llama" and config.mlp_bias:
        biased |= {"gate_up", "down"}

    head_dim = size("head_dim", size("hidden_size") // size("num_attention_heads"))
    context, rotary = size("max_position_embeddings"), dict(config.rope_parameters)
    if rotary["rope_type"] == "yarn":  # which Qwen's users switch on without raising the context
        trained = rotary["original_max_position_embeddings"]
        rotary["factor"] = rotary["factor"] or context / trained
        context = max(context, int(trained * rotary["factor"]))
    return Architecture(
        vocab_size=size("vocab_size"),
        context=context,
        hidden=size("hidden_size"),
        inner=size("intermediate_size"),
        heads=size("num_attention_heads"),
        kv_heads=size("num_key_value_heads"),
        head_dim=head_dim,
        epsilon=float(config.rms_norm_eps),
        rotation=rope.KINDS[rotary["rope_type"]](rotary, head_dim),
        windows=tuple(
            size("sliding_window") if kind == "sliding_attention" else 0
            for kind in _layer_types(config)
        ),
        biased=frozenset(biased),
        qk_norm=family == "qwen3",
        tied=bool(config.tie_word_embeddings),
    )
