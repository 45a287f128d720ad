"""The architectures that GGUF has for draft heads. Each is a family with no decoder of its own."""

from foretell.architectures import block_heads
from foretell.architectures.families import GGUF_FAMILIES
from foretell.architectures.parts import Family
from foretell.checkpoints.gguf.configs import REQUIRED, Config, Fields

_GEMMA4 = GGUF_FAMILIES["gemma4"]


def _assistant(fields: Fields) -> Config:
    """The converter leaves out the clusters of tokens, so it scores them all."""
    return _GEMMA4.gguf_configs["gemma4"](fields) | {
        "backbone_hidden_size": fields.size("embedding_length_out"),
        "use_ordered_embeddings": False,
    }


def _eagle3(fields: Fields) -> Config:
    tokens = fields.tensors.get("d2t")
    return fields.usual(
        "llama",
        eagle_aux_hidden_state_layer_ids=fields.get("target_layers", REQUIRED),
        target_hidden_size=fields.size("target_hidden_size"),
        draft_vocab_size=tokens and tokens.shape[0],
        norm_before_residual=fields.get("norm_before_residual"),
        norm_before_fc=fields.get("norm_before_fc"),
    )


_ASSISTANT_NAMES = {name: f"nextn.{name}" for name in ("pre_projection", "post_projection")}
_EAGLE3_NAMES = {"hidden_norm": "attn_norm_2", "model.input_norm": "enc.output_norm"}
_HEADS = (
    Family({}, {"gemma4-assistant": _assistant}, {**_GEMMA4.gguf_names, **_ASSISTANT_NAMES}),
    block_heads.GGUF_FAMILY,
    Family({}, {"eagle3": _eagle3}, _EAGLE3_NAMES, permuted=True),
)
GGUF_ARCHITECTURES = GGUF_FAMILIES | {name: each for each in _HEADS for name in each.gguf_configs}
