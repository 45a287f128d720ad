"""A file's metadata as the config that transformers would have had for it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foretell.checkpoints.gguf.file import Tensor
from foretell.core import checks
from foretell.core.errors import ForetellError

Config = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_SIZE = 1 << 20
_REQUIRED = object()


class Fields:
    """One architecture's metadata, and the tensors whose presence says the rest."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.architecture = str(metadata.get("general.architecture"))
        self.tensors = tensors
        self._metadata = metadata

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"it lacks {self.architecture}.{key}")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def size(
        self, key: str, default: Any = _REQUIRED, layer: int = 0, most: int = _MOST_SIZE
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
        """The number of layers, not counting those of a draft head."""
        count = self.size("block_count", most=len(self.tensors))
        return count - checks.integer(
            "nextn_predict_layers", self.get("nextn_predict_layers", 0), 0, count - 1
        )

    @property
    def context(self) -> int:
        return self.size("context_length", most=2**30)

    @property
    def head_dim(self) -> int:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        return self.size(
            "attention.key_length",
            self.get("rope.dimension_count", usual) if self.architecture == "llama" else usual,
        )

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, each `period`th layer sees all, and the others slide."""
        slides = self.get("attention.sliding_window_pattern", period)
        if not self.get("attention.sliding_window"):
            slides = 1
        if not isinstance(slides, list):
            slides = [(layer + 1) % slides for layer in range(self.layers)]
        return [_SLIDING if each else _FULL for each in slides]

    def rope(self, theta: float = 10_000.0) -> Config:
        rope = {"rope_type": "default", "rope_theta": float(self.get("rope.freq_base", theta))}
        kind = self.get("rope.scaling.type", "linear")
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear"))  # its older key
        trained = self.get("rope.scaling.original_context_length", self.context)
        if "rope_freqs.weight" in self.tensors:  # each frequency's divisor, as for llama3's scaling
            divisors = self.vector("rope_freqs.weight")
            return rope | _divided(divisors, divisors, self.context) | {"attention_factor": 1.0}
        if "rope_factors_long.weight" in self.tensors:
            tables = (self.vector(f"rope_factors_{each}.weight") for each in ("short", "long"))
            return (
                rope
                | _divided(next(tables), next(tables), trained)
                | {"factor": self.context / trained}
                | {"attention_factor": self.get("rope.scaling.attn_factor")}
            )
        if kind == "yarn" and factor:
            names = {
                "yarn_beta_fast": "beta_fast",
                "yarn_beta_slow": "beta_slow",
                "yarn_attn_factor": "attention_factor",
                "yarn_log_multiplier": "mscale_all_dim",
            }
            rope |= {
                own: value
                for key, own in names.items()
                if (value := self.get(f"rope.scaling.{key}"))
            }
            rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
            return rope | {
                "rope_type": kind,
                "factor": factor,
                "original_max_position_embeddings": trained,
            }
        if kind not in ("linear", "none"):
            raise ForetellError(f"the RoPE scaling {kind} of this GGUF file is not implemented")
        return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor else rope

    def ropes(self, theta: float, sliding_theta: float) -> Config:
        own = float(self.get("rope.freq_base_swa", sliding_theta))
        return {_FULL: self.rope(theta), _SLIDING: {"rope_type": "default", "rope_theta": own}}


def _divided(short: list[float], long: list[float], trained: int) -> Config:
    tables = {"short_factor": short, "long_factor": long, "factor": 1.0}
    return {"rope_type": "longrope", **tables, "original_max_position_embeddings": trained}


def _usual(fields: Fields, model_type: str) -> Config:
    heads = fields.size("attention.head_count")
    return {
        "model_type": model_type,
        "hidden_size": fields.size("embedding_length"),
        "intermediate_size": fields.size(
            "feed_forward_length", fields.get("expert_feed_forward_length") or _REQUIRED
        ),
        "num_hidden_layers": fields.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": fields.size("attention.head_count_kv", heads),
        "head_dim": fields.head_dim,
        "max_position_embeddings": fields.context,
        "rms_norm_eps": fields.get("attention.layer_norm_rms_epsilon", _REQUIRED),
        "rope_parameters": fields.rope(),
        "attention_bias": "blk.0.attn_q.bias" in fields.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in fields.tensors,
    }


def _experts(fields: Fields, count_field: str = "num_experts") -> Config:
    count = fields.size("expert_count")
    stack = next(tensor for name, tensor in fields.tensors.items() if "ffn_down_exps.w" in name)
    if stack.shape[0] != count:
        raise ValueError(f"it claims {count} experts, and holds {stack.shape[0]}")
    return {
        count_field: count,
        "num_experts_per_tok": fields.size("expert_used_count"),
        "moe_intermediate_size": stack.shape[-1],
    }


def _llama(fields: Fields) -> Config:
    """Mistral's and Mixtral's files have this architecture too."""
    if not fields.get("expert_count"):
        return _usual(fields, "llama")
    return _usual(fields, "mixtral") | _experts(fields, "num_local_experts")


def _layer_types(fields: Fields, kind: str, tensor: str) -> Config:
    recurrent = (f"blk.{layer}.{tensor}.weight" in fields.tensors for layer in range(fields.layers))
    return {"layer_types": [kind if each else _FULL for each in recurrent]}


def _qwen3_5(fields: Fields, model_type: str) -> Config:
    heads, share = (
        fields.size("ssm.time_step_rank"),
        fields.size("rope.dimension_count") / fields.head_dim,
    )
    config = _usual(fields, model_type) | _layer_types(fields, "linear_attention", "ssm_out")
    if model_type != "qwen3_5_text":
        shared = fields.size("expert_shared_feed_forward_length")
        config |= _experts(fields) | {"shared_expert_intermediate_size": shared}
    return config | {
        "from_gguf": True,  # the converter rearranges the delta net's heads
        "rope_parameters": fields.rope() | {"partial_rotary_factor": share},
        "linear_conv_kernel_dim": fields.size("ssm.conv_kernel"),
        "linear_num_key_heads": fields.size("ssm.group_count"),
        "linear_key_head_dim": fields.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": fields.size("ssm.inner_size") // heads,
    }


def _lfm2(fields: Fields, model_type: str) -> Config:
    if model_type == "lfm2" and fields.get("attention.sliding_window"):
        raise ForetellError("LFM2 with a sliding window is not implemented")
    config = _usual(fields, model_type) | _layer_types(fields, "conv", "shortconv.conv")
    if model_type == "lfm2_moe":
        config |= _experts(fields) | {
            "num_dense_layers": fields.get("leading_dense_block_count", 0)
        }
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": fields.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _windows(fields: Fields, period: int) -> Config:
    window = fields.get("attention.sliding_window") or fields.context
    return {"sliding_window": window, "layer_types": fields.layer_types(period)}


def _ministral3(fields: Fields) -> Config:
    trained = fields.get("rope.scaling.original_context_length", fields.context)
    growth = {
        "llama_4_scaling_beta": fields.get("attention.temperature_scale", 0.0),
        "original_max_position_embeddings": trained,
    }
    if not growth["llama_4_scaling_beta"]:
        return _usual(fields, "llama")
    return _usual(fields, "ministral3") | {
        "sliding_window": None,
        "rope_parameters": fields.rope() | growth,
    }


def _granite(fields: Fields) -> Config:
    if fields.get("expert_shared_feed_forward_length"):
        raise ForetellError("Granite's shared experts are not implemented")
    if not fields.get("rope.scaling.finetuned", True):  # which is what llama.cpp takes it to mean
        raise ForetellError("Granite without RoPE is not implemented for GGUF")
    has_experts = bool(fields.get("expert_count"))
    config = _usual(fields, "granitemoe" if has_experts else "granite")
    return (
        config
        | (_experts(fields, "num_local_experts") if has_experts else {})
        | {
            "attention_multiplier": fields.get("attention.scale", fields.head_dim**-0.5),
            "embedding_multiplier": fields.get("embedding_scale", 1.0),
            "residual_multiplier": fields.get("residual_scale", 1.0),
            "logits_scaling": fields.get("logit_scale", 1.0),
        }
    )


def _phi3(fields: Fields) -> Config:
    share = fields.size("rope.dimension_count", fields.head_dim) / fields.head_dim
    return _usual(fields, "phi3") | {
        "sliding_window": fields.get("attention.sliding_window") or None,
        "original_max_position_embeddings": fields.get(
            "rope.scaling.original_context_length", fields.context
        ),
        "rope_parameters": fields.rope() | {"partial_rotary_factor": share},
    }


def _olmo(fields: Fields) -> Config:
    if not fields.get("attention.sliding_window"):
        return _usual(fields, "olmo2")
    theta = fields.rope()["rope_theta"]
    return (
        _usual(fields, "olmo3")
        | _windows(fields, 4)
        | {"rope_parameters": fields.ropes(theta, theta)}
    )


def _gemma(fields: Fields, model_type: str, period: int, layers_of_27b: int) -> Config:
    """Files do not hold the scale of the scores, which differs only in the 27B models."""
    config = _usual(fields, model_type) | _windows(fields, period)
    wide = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": wide if fields.layers == layers_of_27b else fields.head_dim,
        "attn_logit_softcapping": fields.get("attn_logit_softcapping"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
    }


def _gemma3(fields: Fields) -> Config:
    return _gemma(fields, "gemma3_text", 6, 62) | {"rope_parameters": fields.ropes(1e6, 1e4)}


def _gemma4(fields: Fields) -> Config:
    config = _usual(fields, "gemma4_text") | _windows(fields, 6)
    full, sliding = map(config["layer_types"].index, (_FULL, _SLIDING))
    divisors, ropes = fields.vector("rope_freqs.weight"), fields.ropes(1e6, 1e4)
    ropes[_FULL] = {
        "rope_type": "proportional",
        "rope_theta": ropes[_FULL]["rope_theta"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    if fields.get("expert_count"):
        config |= _experts(fields)
        config |= {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}
    table = fields.tensors.get("per_layer_token_embd.weight")
    last = fields.size("feed_forward_length", layer=-1)
    return config | {
        "rope_parameters": ropes,
        "head_dim": fields.size("attention.key_length_swa"),
        "global_head_dim": fields.head_dim,
        "num_key_value_heads": fields.size("attention.head_count_kv", layer=sliding),
        "num_global_key_value_heads": fields.size("attention.head_count_kv", layer=full),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in fields.tensors,
        "num_kv_shared_layers": fields.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": last != config["intermediate_size"],
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 1,
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
    }


def _gpt2(fields: Fields) -> Config:
    return {
        "model_type": "gpt2",
        "n_embd": fields.size("embedding_length"),
        "n_inner": fields.size("feed_forward_length"),
        "n_layer": fields.layers,
        "n_head": fields.size("attention.head_count"),
        "n_positions": fields.context,
        "layer_norm_epsilon": fields.get("attention.layer_norm_epsilon", _REQUIRED),
    }


ARCHITECTURES: Mapping[str, Callable[[Fields], Config]] = {
    "gemma2": lambda fields: _gemma(fields, "gemma2", 2, 46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": lambda fields: _lfm2(fields, "lfm2"),
    "lfm2moe": lambda fields: _lfm2(fields, "lfm2_moe"),
    "llama": _llama,
    "mistral3": _ministral3,
    "olmo2": _olmo,
    "olmoe": lambda fields: _usual(fields, "olmoe") | _experts(fields),
    "phi3": _phi3,
    "qwen2": lambda fields: _usual(fields, "qwen2"),
    "qwen3": lambda fields: _usual(fields, "qwen3"),
    "qwen35": lambda fields: _qwen3_5(fields, "qwen3_5_text"),
    "qwen35moe": lambda fields: _qwen3_5(fields, "qwen3_5_moe_text"),
    "qwen3moe": lambda fields: (
        _usual(fields, "qwen3_moe") | _experts(fields) | {"norm_topk_prob": True}
    ),
    "qwen3next": lambda fields: _qwen3_5(fields, "qwen3_next"),
    "smollm3": lambda fields: _usual(fields, "smollm3"),
}
# The converter interleaves the two halves of each head of their queries and keys.
PERMUTED = ("granite", "granitemoe", "llama", "mistral3", "smollm3")


def config_of(fields: Fields) -> Config:
    if "token_embd.weight" not in fields.tensors:
        raise ValueError("it lacks the tensor token_embd.weight")
    return ARCHITECTURES[fields.architecture](fields) | {
        "vocab_size": fields.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in fields.tensors,
        "is_causal": bool(fields.get("attention.causal", True)),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
