"""A description's weights, from a GGUF file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import Description, Linear, Norm, Part, Table, Vector
from foretell.architectures.gguf_heads import GGUF_ARCHITECTURES
from foretell.architectures.source import Interleaving, of_expert, own_rows, shapes, stacked_shapes
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.file import FLOATS, Blocks, Tensor, floats_of
from foretell.checkpoints.tensors import check_finite
from foretell.core.errors import ForetellError
from foretell.core.sampling import Floats

# The names of most families' parts, which a family's own add to or replace.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
# Matrices that read the same input, which a converter may write one below the other.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_SCALED = ("NVFP4", "F8_E4M3")  # types beside which a number may scale each whole matrix


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class GgufSource:
    """The converter has transposed what needs it, added their 1 to norms, and stacked experts."""

    def __init__(
        self, checkpoint: GgufCheckpoint, description: Description, parts: list[Part]
    ) -> None:
        family = GGUF_ARCHITECTURES[checkpoint.architecture]
        self.tied = description.tied
        self._names = {**_NAMES, **family.gguf_names}
        self._names |= {description.head.name: "token_embd"} if self.tied else {}
        self._layers = checkpoint.config.num_hidden_layers  # a draft head's layer follows them
        self._checkpoint = checkpoint
        self._tensors = dict(checkpoint.tensors)
        for mixer in filter(None, (layer.mixer for layer in description.layers)):
            self._take_apart(mixer.inputs)
        vectors = (part for part in description.parts() if isinstance(part, Vector))
        self._vectors = {self._place(part.name)[1] for part in vectors}
        self._in_order = Interleaving(description.attentions * family.permuted).undo
        for name, shape in (item for part in parts for item in self._shapes(part).items()):
            if name not in self._tensors:
                raise ForetellError(f"{checkpoint.name} lacks the tensor {name}")
            if _squeezed(stored := self._tensors[name].shape) != _squeezed(shape):
                raise ForetellError(
                    f"the tensor {name} of {checkpoint.name} has shape {stored}, "
                    f"but its metadata asks for {shape}"
                )

    def unused(self, description: Description, *others: Part) -> list[str]:
        parts = (*description.parts(), *others)
        known = {name for part in parts for name in self._shapes(part)}
        known.update(filter(None, map(self._scale_name, parts)))
        known |= {f"{self._place(module)[1]}.weight" for module in description.unused}
        blocks = self._checkpoint.metadata[f"{self._checkpoint.architecture}.block_count"]
        # The config holds RoPE's tables, and the blocks after the model's own are a draft head's.
        idle = ("rope_f", *(f"blk.{block}." for block in range(self._layers, blocks)))
        return [n for n in self._tensors if not n.startswith(idle) and n not in known]

    def format_of(self, part: Linear | Table) -> str:
        stored = self._tensor(part, 0).type
        return stored.lower() if stored in FLOATS else stored

    def matrix(self, part: Linear | Table) -> NDArray[Any] | Blocks:
        stored = self._tensor(part, 0).read()
        rows = np.atleast_2d(stored.data if isinstance(stored, Blocks) else stored)
        rows = self._in_order(part, own_rows(part, of_expert(part, rows, 2)))
        return Blocks(stored.type, rows, self._scale(part)) if isinstance(stored, Blocks) else rows

    def weights(self, part: Norm | Vector) -> Floats:
        return self._floats(part, 0)

    def bias(self, part: Linear | Norm) -> Floats:
        return self._in_order(part, own_rows(part, of_expert(part, self._floats(part, 1), 1)))

    def _scale(self, part: Linear | Table) -> float:
        if not (name := self._scale_name(part)):
            return 1
        scales = self._tensors[name].read()
        assert not isinstance(scales, Blocks)
        return float(scales[part.expert.index if isinstance(part, Linear) and part.expert else 0])

    def _scale_name(self, part: Part) -> str | None:
        """Gemma 4's experts have such a tensor anyway, into which the converter folds theirs."""
        weight = next(iter(self._shapes(part)))
        name, stored = weight.removesuffix("weight") + "scale", self._tensors.get(weight)
        scales = self._tensors.get(name)
        if not (stored and scales and stored.type in _SCALED) or name in self._vectors:
            return None
        return name if (scales.type, scales.shape) == ("F32", stored.shape[:-2] or (1,)) else None

    def _take_apart(self, inputs: Sequence[Linear]) -> None:
        block = self._place(inputs[0].name)[0]
        rows = {self._place(part.name)[1].removeprefix(block): part.outputs for part in inputs}
        for (fused, names), kind in product(_FUSED.items(), ("weight", "bias")):
            whole = self._tensors.get(f"{block}{fused}.{kind}")
            counts = [rows.get(name, 0) for name in names]
            if whole and all(counts) and whole.shape[0] == sum(counts):
                del self._tensors[f"{block}{fused}.{kind}"]
                for name, count, end in zip(names, counts, accumulate(counts), strict=True):
                    self._tensors[f"{block}{name}.{kind}"] = whole.part(end - count, count)

    def _floats(self, part: Part, index: int) -> Floats:
        values = floats_of(self._tensor(part, index).read())
        check_finite(values, f"{part.name} of {self._checkpoint.name}")
        return values

    def _tensor(self, part: Part, index: int) -> Tensor:
        return self._tensors[list(self._shapes(part))[index]]

    def _shapes(self, part: Part) -> dict[str, tuple[int, ...]]:
        """The tensors in which the file stores a part, its weights first."""
        block, name = self._place(str(part.name))
        is_apart = f"{name}.weight" in self._tensors  # as in the heads of Ollama's files
        if isinstance(part, Linear) and part.expert and not is_apart:
            paired = f"{block}ffn_gate_up_exps.weight" in self._tensors
            role = "gate_up" if paired and part.expert.pairing else part.expert.role
            stack = f"{block}ffn_{role}_exps"
            return stacked_shapes(part, f"{stack}.weight", f"{stack}.bias", paired=paired)
        return shapes(replace(part, transposed=False) if isinstance(part, Linear) else part, name)

    def _place(self, module: str) -> tuple[str, str]:
        """Its block in the file, and its whole name there."""
        layer = re.fullmatch(r"\w+\.\w+\.(\d+)\.(.+)", module)
        block, within = (f"blk.{layer[1]}.", layer[2]) if layer else ("", module)
        block = f"blk.{self._layers}." if module.startswith("mtp.") else block
        return block, block + self._names.get(within, within)
