"""A file's metadata as a config of transformers: the pieces that families share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foretell.checkpoints.gguf.file import Tensor
from foretell.core import checks
from foretell.core.errors import ForetellError

Config = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_SIZE = 1 << 20
_MOST_LAYERS = 1024
REQUIRED = object()  # in place of a default
_TRAINED = "original_max_position_embeddings"
_YARN = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "attn_factor": "attention_factor",
    "log_multiplier": "mscale_all_dim",
}


class Fields:
    """One architecture's metadata, and the tensors whose presence says the rest."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.architecture = str(metadata.get("general.architecture"))
        self.tensors = tensors
        self.metadata = metadata

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if value is REQUIRED:
            raise ValueError(f"it lacks {self.architecture}.{key}")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def size(
        self, key: str, default: Any = REQUIRED, layer: int = 0, most: int = _MOST_SIZE
    ) -> int:
        value = self.get(key, default)
        if isinstance(value, list):  # for each layer, and 0 where a layer has none
            value = value[layer] or max(value)
        return checks.integer(f"{self.architecture}.{key}", value, 1, most)

    def vector(self, name: str) -> list[float]:
        tensor = self.tensors[name]
        values = tensor.read() if len(tensor.shape) == 1 and tensor.nbytes <= _MOST_SIZE else None
        if not isinstance(values, np.ndarray) or not (values > 0).all():
            raise ValueError(f"{name} is not a short vector of positive numbers")
        return list(values.tolist())

    @property
    def layers(self) -> int:
        """The number of layers, not counting those of a draft head, unless it has no others."""
        count = self.size("block_count", most=_MOST_LAYERS)
        drafting = self.get("nextn_predict_layers", 0)
        return count - checks.integer("nextn_predict_layers", drafting, 0, count) or count

    @property
    def vocabulary(self) -> int:
        """A draft head may have no embeddings of its own."""
        if embeddings := self.tensors.get("token_embd.weight"):
            return embeddings.shape[0]
        return sum(1 for _ in self.metadata["tokenizer.ggml.tokens"])

    @property
    def context(self) -> int:
        return self.size("context_length", most=2**30)

    @property
    def trained(self) -> Any:
        """The context before any scaling."""
        return self.get("rope.scaling.original_context_length", self.context)

    @property
    def head_dim(self) -> int:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        usual = self.get("rope.dimension_count", usual) if self.architecture == "llama" else usual
        return self.size("attention.key_length", usual)

    def windows(self, period: int) -> Config:
        """Unless the file says otherwise, each `period`th layer sees all, and the others slide."""
        window = self.get("attention.sliding_window")
        slides = self.get("attention.sliding_window_pattern", period) if window else 1
        if not isinstance(slides, list):
            slides = [(layer + 1) % slides for layer in range(self.layers)]
        kinds = [SLIDING if each else FULL for each in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def recurrent_layers(self, kind: str, tensor: str) -> list[str]:
        """Layer types: `kind` where a layer has that tensor, and attention elsewhere."""
        has = (f"blk.{layer}.{tensor}.weight" in self.tensors for layer in range(self.layers))
        return [kind if each else FULL for each in has]

    def in_any_layer(self, tensor: str) -> bool:
        return any(f"blk.{layer}.{tensor}" in self.tensors for layer in range(self.layers))

    def rope(self, theta: float = 10_000.0) -> Config:
        rope = {"rope_type": "default", "rope_theta": float(self.get("rope.freq_base", theta))}
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear"))  # its older key
        if "rope_freqs.weight" in self.tensors:  # each frequency's divisor, as for llama3's scaling
            divisors = self.vector("rope_freqs.weight")
            return rope | self._divided(divisors, divisors, self.context, 1.0)
        if "rope_factors_long.weight" in self.tensors:
            short, long = (self.vector(f"rope_factors_{each}.weight") for each in ("short", "long"))
            scale = self.get("rope.scaling.attn_factor")
            return rope | self._divided(short, long, self.trained, scale)
        if kind == "yarn" and factor:
            given = {own: self.get(f"rope.scaling.yarn_{key}") for key, own in _YARN.items()}
            rope |= {own: value for own, value in given.items() if value}
            rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
            return rope | {"rope_type": kind, "factor": factor, _TRAINED: self.trained}
        if kind not in ("linear", "none"):
            raise ForetellError(f"the RoPE scaling {kind} of this GGUF file is not implemented")
        return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor else rope

    def ropes(self, theta: float, sliding_theta: float) -> Config:
        own = float(self.get("rope.freq_base_swa", sliding_theta))
        return {FULL: self.rope(theta), SLIDING: {"rope_type": "default", "rope_theta": own}}

    def proportional_rope(self, theta: float) -> Config:
        """The frequencies that are not rotated have a huge divisor."""
        divisors = self.vector("rope_freqs.weight")
        return {
            "rope_type": "proportional",
            "rope_theta": float(self.get("rope.freq_base", theta)),
            "partial_rotary_factor": divisors.count(1) / len(divisors),
        }

    def partial_rope(self) -> Config:
        """For a family that may rotate only a part of each head."""
        rotated = self.size("rope.dimension_count", self.head_dim)
        return self.rope() | {"partial_rotary_factor": rotated / self.head_dim}

    def usual(self, model_type: str, **changes: Any) -> Config:
        """What the files of most families hold."""
        heads = self.size("attention.head_count")
        of_experts = self.get("expert_feed_forward_length") or REQUIRED
        epsilon = self.get("attention.layer_norm_epsilon") or REQUIRED  # Nemotron's key
        return {
            "model_type": model_type,
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": self.size("feed_forward_length", of_experts),
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": self.size("attention.head_count_kv", heads),
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon", epsilon),
            "rope_parameters": self.rope(),
            "hidden_act": "silu",
            "layer_types": [FULL] * self.layers,
            "sliding_window": None,
            # Layer 0 decides, so that a stray bias in another is refused by its own name.
            "attention_bias": any(
                f"blk.0.attn_{each}.bias" in self.tensors for each in ("q", "qkv")
            ),
            "mlp_bias": "blk.0.ffn_up.bias" in self.tensors,
        } | changes

    def experts(self, count_field: str = "num_experts") -> Config:
        count = self.size("expert_count")
        stack = next(each for name, each in self.tensors.items() if "ffn_down_exps.w" in name)
        if stack.shape[0] != count:
            raise ValueError(f"it claims {count} experts, and holds {stack.shape[0]}")
        return {
            count_field: count,
            "num_experts_per_tok": self.size("expert_used_count"),
            "moe_intermediate_size": stack.shape[-1],
        }

    def _divided(self, short: list[float], long: list[float], trained: int, scale: Any) -> Config:
        tables = {"short_factor": short, "long_factor": long, "factor": self.context / trained}
        return {"rope_type": "longrope", **tables, _TRAINED: trained, "attention_factor": scale}


def config_of(fields: Fields, of_family: Callable[[Fields], Config]) -> Config:
    return of_family(fields) | {
        "vocab_size": fields.vocabulary,
        "tie_word_embeddings": "output.weight" not in fields.tensors,
        "is_causal": bool(fields.get("attention.causal", True)),
        **dict.fromkeys(("eos_token_id", "architectures")),
    }
