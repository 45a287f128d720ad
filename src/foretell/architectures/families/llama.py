"""Llama, whose architecture in GGUF is also that of Mistral's and Mixtral's files."""

from foretell.architectures.description import Description, Layer
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def llama(model: Parts) -> Description:
    def layer(at: Parts) -> Layer:
        return Layer(at.attention(bias=at.config.attention_bias), at.mlp(bias=at.config.mlp_bias))

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    if not fields.get("expert_count"):
        return fields.usual("llama")
    return fields.usual("mixtral") | fields.experts("num_local_experts")


_NAMES = {"block_sparse_moe.gate": "ffn_gate_inp"}  # Mixtral's router
FAMILY = Family({"llama": llama}, {"llama": _config}, _NAMES, permuted=True)
