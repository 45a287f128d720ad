"""For each native family, tiny configs with its distinctive fields switched on."""

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"sliding_window": 8, "layer_types": [SLIDING, FULL, SLIDING]}
BIASES = {"attention_bias": True, "mlp_bias": True}

TRAINED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", **TRAINED}
TUNED_YARN = YARN | {"beta_fast": 8.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}
LOCAL = {"rope_type": "default", "rope_theta": 50.0}
GROWING = YARN | {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 32, "factor": 16}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0],
}  # fmt: skip

GEMMA = {"head_dim": 16, "attention_bias": True, "final_logit_softcapping": 3.0}
GEMMA4 = GEMMA | {
    "sliding_window": 8,
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 24,
    "vocab_size_per_layer_input": 272,
    "initializer_range": 0.05,
}

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 50}
DELTA = {
    "head_dim": 16, "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10,
    "linear_value_head_dim": 36, "initializer_range": 0.08,
}  # fmt: skip
CONV = {"layer_types": ["conv", FULL, "conv"]}
MAMBA = "linear_attention"
GRANITE4 = {
    "layer_types": [MAMBA, FULL, MAMBA], "mamba_n_heads": 12, "mamba_d_state": 10,
    "mamba_chunk_size": 16, "shared_intermediate_size": 50, "embedding_multiplier": 5.0,
    "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 3.0,
}  # fmt: skip
NEMOTRON = {
    "head_dim": 16, "mamba_num_heads": 16, "mamba_head_dim": 20, "n_groups": 2,
    "ssm_state_size": 10, "chunk_size": 16, "initializer_range": 0.08,
}  # fmt: skip
NEMOTRON_EXPERTS = NEMOTRON | {
    "layers_block_type": [MAMBA, "moe", FULL, "moe"], "n_routed_experts": 5,
    "moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 50,
    "routed_scaling_factor": 2.5,
}  # fmt: skip
AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}

# One for each family.
FAMILIES = {
    "gemma2": GEMMA | WINDOW | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | WINDOW | {
        "query_pre_attn_scalar": 30, "rope_parameters": {FULL: LINEAR, SLIDING: LOCAL},
    },
    "gemma4_text": GEMMA4 | {
        "hidden_size_per_layer_input": 10, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    },
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": LOCAL_EXPERTS | WINDOW | {
        "head_dim": 16, "rope_parameters": YARN | {"truncate": False}, "initializer_range": 0.2,
    },
    "granitemoehybrid": GRANITE4 | LOCAL_EXPERTS,
    "lfm3": {"layer_types": ["conv", FULL, SLIDING], "sliding_window": 8, "head_dim": 16},
    "nemotron_h": NEMOTRON_EXPERTS,
    "qwen3_vl_text": {"head_dim": 16, "rope_parameters": AXES},
    "qwen3_vl_moe_text": EXPERTS | {"head_dim": 16, "rope_parameters": AXES},
    "gpt2": {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True},
    "granite": BIASES | {
        "embedding_multiplier": 5.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1,
        "logits_scaling": 3.0,
    },
    "granitemoe": LOCAL_EXPERTS | {
        "embedding_multiplier": 5.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1,
    },
    "lfm2": CONV | {"conv_bias": True, "block_multiple_of": 48},
    "lfm2_moe": CONV | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "mixtral": LOCAL_EXPERTS | {"sliding_window": 8},
    "olmoe": EXPERTS | {"intermediate_size": 40},
    "qwen3_5_moe_text": DELTA | SHARED,
    "qwen3_5_text": DELTA,
    "qwen3_moe": EXPERTS | {"head_dim": 16, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": DELTA | SHARED,
    "llama": BIASES | {"head_dim": 80},
    "ministral": WINDOW | {"head_dim": 16},
    "ministral3": {"head_dim": 16, "sliding_window": 40, "rope_parameters": GROWING},
    "mistral": {"sliding_window": 8, "head_dim": 16},
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOW | {"rope_parameters": {FULL: YARN, SLIDING: LOCAL}},
    "phi3": {
        "sliding_window": 100, "original_max_position_embeddings": 400, "rope_parameters": LONGROPE,
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "attention_bias": True},
    "smollm3": BIASES | {
        "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8,
    },
}  # fmt: skip

# Fields that cannot be on together with those above.
VARIANTS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "exact gelu": ("llama", {"hidden_act": "gelu"}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "tuned yarn": ("qwen3", {"head_dim": 32, "rope_parameters": TUNED_YARN}),
    "gemma 4 with experts": ("gemma4_text", GEMMA4 | {
        "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40,
        "hidden_size_per_layer_input": 0,
    }),
    "dense granite 4": ("granitemoehybrid", GRANITE4 | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope",
        "mamba_proj_bias": True,
    }),
    "dense nemotron": ("nemotron_h", NEMOTRON | {"layers_block_type": [MAMBA, FULL, "mlp", MAMBA]}),
    "latent experts": ("nemotron_h", NEMOTRON_EXPERTS | {"moe_latent_size": 24}),
    "phi-4": ("phi3", {}),
    "unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "keys as values": ("gemma4_text", GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    }),
}  # fmt: skip
