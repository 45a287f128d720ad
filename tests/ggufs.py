"""Tiny GGUF files, written with the `gguf` package in the way of llama.cpp's converter."""

import copy
import itertools

import gguf
import numpy as np
import torch

import tiny
from quants import Type, quantized

# Sizes at which K types fit.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
WIDE["initializer_range"] = 0.05


def _interleaved(rows, head_dim):
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def save(built, path, kinds=("F32",), metadata=None, tensors=None, architecture="llama", **options):
    """Matrices take the `kinds` in turn. Returns the model with the values that the file holds."""
    built, config = copy.deepcopy(built), built.config
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    writer = gguf.GGUFWriter(path, architecture, **options)
    words = tiny.tokenizer().convert_ids_to_tokens(range(258))
    padding = [f"[PAD{token}]" for token in range(258, tiny.VOCAB)]
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters.get("rope_theta"),
    }
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": words + padding}
    vocabulary |= {"token_type": [1] * 256 + [3, 3] + [5] * len(padding), "add_bos_token": True}
    vocabulary |= {"bos_token_id": tiny.START, "eos_token_id": tiny.END}
    fields = {f"{architecture}.{key}": value for key, value in own.items()}
    fields |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    for key, value in (
        fields | {"tokenizer.chat_template": tiny.TEMPLATE} | (metadata or {})
    ).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    turns = itertools.cycle(kinds)
    for index, (name, parameter) in enumerate(built.named_parameters()):
        values, kind = parameter.detach().numpy(), "F32"
        if values.ndim == 2:
            kind = next(turns)
            values = quantized(values, kind, index)
            parameter.data = torch.tensor(
                gguf.dequantize(values, Type[kind]).reshape(parameter.shape)
            )
        if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
            values = _interleaved(values, config.head_dim)
        values = values + 1 if architecture.startswith("gemma") and "norm" in name else values
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), values, raw_dtype=Type[kind])
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return built
