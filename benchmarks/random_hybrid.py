"""Writes a Q8_0 GGUF file of random weights in the shapes of Qwen3.5-4B, for timing.

python random_hybrid.py PEERS
"""

import sys
from pathlib import Path

import gguf
import numpy as np

from foretell.checkpoints.gguf import file

HIDDEN, INNER, LAYERS, VOCABULARY = 2560, 9216, 32, 248_320
SIZES = {
    "block_count": LAYERS, "context_length": 262_144, "embedding_length": HIDDEN,
    "feed_forward_length": INNER, "attention.head_count": 16, "attention.head_count_kv": 4,
    "attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64,
    "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096, "full_attention_interval": 4,
}  # fmt: skip
EVERY = {
    "attn_norm": (HIDDEN,), "post_attention_norm": (HIDDEN,), "ffn_gate": (INNER, HIDDEN),
    "ffn_up": (INNER, HIDDEN), "ffn_down": (HIDDEN, INNER),
}  # fmt: skip
ATTENTION = {
    "attn_q": (8192, HIDDEN), "attn_k": (1024, HIDDEN), "attn_v": (1024, HIDDEN),
    "attn_output": (HIDDEN, 4096), "attn_q_norm": (256,), "attn_k_norm": (256,),
}  # fmt: skip
DELTA = {
    "attn_qkv": (8192, HIDDEN), "attn_gate": (4096, HIDDEN), "ssm_alpha": (32, HIDDEN),
    "ssm_beta": (32, HIDDEN), "ssm_out": (HIDDEN, 4096), "ssm_norm": (128,),
}  # fmt: skip

peers, random = Path(sys.argv[1]), np.random.default_rng(0)
writer = gguf.GGUFWriter(peers / "hybrid-Q8_0.gguf", "qwen35")
for key, value in SIZES.items():
    writer.add_uint32(f"qwen35.{key}", value)
writer.add_rope_dimension_sections([11, 11, 10, 0])
writer.add_rope_freq_base(1e7)
writer.add_layer_norm_rms_eps(1e-6)
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("qwen35")
known = file.read(peers / "llama.cpp/models/ggml-vocab-qwen35.gguf")[0]
tokens = list(known["tokenizer.ggml.tokens"])
writer.add_token_list([*tokens, *(f"[PAD{n}]" for n in range(len(tokens), VOCABULARY))])
writer.add_token_merges(list(known["tokenizer.ggml.merges"]))
writer.add_eos_token_id(VOCABULARY - 1)

Q8_0 = gguf.GGMLQuantizationType.Q8_0
blocks = gguf.quantize(random.normal(0, 0.02, (1_000_003, 32)).astype(np.float32), Q8_0)


def add(name, shape):
    if len(shape) == 1:
        return writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    chosen = np.resize(
        np.roll(blocks, random.integers(len(blocks)), 0), (shape[0], shape[1] // 32 * 34)
    )
    return writer.add_tensor(f"{name}.weight", chosen, raw_dtype=Q8_0)


add("token_embd", (VOCABULARY, HIDDEN))
add("output_norm", (HIDDEN,))
for layer in range(LAYERS):
    for name, shape in (EVERY | (ATTENTION if layer % 4 == 3 else DELTA)).items():
        add(f"blk.{layer}.{name}", shape)
    if layer % 4 != 3:
        taps = random.normal(0, 0.5, (8192, 4)).astype(np.float32)
        writer.add_tensor(f"blk.{layer}.ssm_conv1d.weight", taps)
        writer.add_tensor(f"blk.{layer}.ssm_a", np.full(32, -0.1, np.float32))
        writer.add_tensor(f"blk.{layer}.ssm_dt.bias", np.zeros(32, np.float32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
