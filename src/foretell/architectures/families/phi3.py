"""Phi-3 and Phi-4, which hold a block's input projections as one matrix."""

from dataclasses import replace

from foretell.architectures.description import Description, Layer, Linear
from foretell.architectures.parts import Family, Parts
from foretell.checkpoints.gguf.configs import Config, Fields


def phi3(model: Parts) -> Description:
    def fused(at: Parts, name: str, parts: tuple[Linear, ...]) -> tuple[Linear]:
        return (at.linear(name, sum(part.outputs for part in parts), at.hidden),)

    def layer(at: Parts) -> Layer:
        mixer, mlp = at.attention(window=at.uniform_window(), rope=at.rope(partial=True)), at.mlp()
        return Layer(
            replace(mixer, inputs=fused(at, "self_attn.qkv_proj", mixer.inputs)),
            replace(mlp, inputs=fused(at, "mlp.gate_up_proj", mlp.inputs)),
        )

    return model.decoder(layer)


def _config(fields: Fields) -> Config:
    return fields.usual("phi3") | {
        "sliding_window": fields.get("attention.sliding_window") or None,
        "original_max_position_embeddings": fields.trained,
        "rope_parameters": fields.partial_rope(),
    }


_NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
FAMILY = Family({"phi3": phi3}, {"phi3": _config}, _NAMES)
