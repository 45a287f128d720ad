"""A description's weights, from a GGUF file."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import (
    Description,
    Linear,
    Norm,
    Part,
    Slice,
    Table,
    Vector,
)
from foretell.architectures.source import stacked_shape, unstacked
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.configs import PERMUTED
from foretell.checkpoints.gguf.file import FLOATS, Blocks, Tensor
from foretell.checkpoints.tensors import check_finite
from foretell.core.errors import ForetellError
from foretell.core.sampling import Floats

# The tensors that the converter names in ways of its own, by the ends of their names.
_RENAMED = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_HEAD = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class GgufSource:
    """The converter has transposed what needs it, added their 1 to norms, and stacked experts."""

    def __init__(
        self, checkpoint: GgufCheckpoint, description: Description, parts: list[Part]
    ) -> None:
        import gguf

        own = next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == checkpoint.architecture)
        self.tied = description.tied
        self._layers = checkpoint.config.num_hidden_layers  # a draft head's layer follows them
        self._map = gguf.get_tensor_name_map(own, self._layers + 1)
        self._checkpoint = checkpoint
        self._head = description.head
        self._head_dims = {
            part: mixer.head_dim
            for mixer in (description.attentions if checkpoint.architecture in PERMUTED else ())
            for part in mixer.inputs[:2]
        }
        for name, shape in (item for part in parts for item in self._shapes(part).items()):
            if name not in checkpoint.tensors:
                raise ForetellError(f"{checkpoint.name} lacks the tensor {name}")
            if _squeezed(stored := checkpoint.tensors[name].shape) != _squeezed(shape):
                raise ForetellError(
                    f"the tensor {name} of {checkpoint.name} has shape {stored}, "
                    f"but its metadata asks for {shape}"
                )

    def unused(self, description: Description) -> list[str]:
        known = {name for part in description.parts() for name in self._shapes(part)}
        known |= {f"{self._map.get_name(module)}.weight" for module in description.unused}
        blocks = self._checkpoint.metadata[f"{self._checkpoint.architecture}.block_count"]
        # The config holds RoPE's tables, and the blocks after the model's own are a draft head's.
        idle = ("rope_f", *(f"blk.{block}." for block in range(self._layers, blocks)))
        return [n for n in self._checkpoint.tensors if not n.startswith(idle) and n not in known]

    def format_of(self, part: Linear | Table) -> str:
        stored = self._tensor(part, 0).type
        return stored.lower() if stored in FLOATS else stored

    def matrix(self, part: Linear | Table) -> NDArray[Any] | Blocks:
        stored = self._tensor(part, 0).read()
        rows = np.atleast_2d(stored.data if isinstance(stored, Blocks) else stored)
        rows = self._in_order(part, unstacked(part, rows))
        return stored._replace(data=rows) if isinstance(stored, Blocks) else rows

    def weights(self, part: Norm | Vector) -> Floats:
        return self._floats(part, 0)

    def bias(self, part: Linear | Norm) -> Floats:
        return self._in_order(part, self._floats(part, 1))

    def _in_order(self, part: Part, rows: NDArray[Any]) -> NDArray[Any]:
        """As transformers has them, with each head's halves apart."""
        if not isinstance(part, Linear) or part not in self._head_dims:
            return rows
        pairs = rows.reshape(-1, self._head_dims[part] // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _floats(self, part: Part, index: int) -> Floats:
        stored = self._tensor(part, index).read()
        values = stored.floats() if isinstance(stored, Blocks) else stored.astype(np.float32)
        check_finite(values, f"{part.name} of {self._checkpoint.name}")
        return values

    def _tensor(self, part: Part, index: int) -> Tensor:
        return self._checkpoint.tensors[list(self._shapes(part))[index]]

    def _shapes(self, part: Part) -> dict[str, tuple[int, ...]]:
        """The tensors in which the file stores a part, its weights first."""
        own = str(part.name).replace("mtp.layers.0.", f"model.layers.{self._layers}.")
        block = "".join(f"blk.{layer}." for layer in re.findall(r"layers\.(\d+)", own))
        name = "token_embd" if self.tied and part == self._head else self._map.get_name(own) or own
        name = f"blk.{self._layers}.nextn.{_HEAD[own]}" if own in _HEAD else name
        weight, bias = f"{name}.weight", f"{name}.bias"
        match part:
            case Linear(expert=Slice(role=role)):
                paired = f"{block}ffn_gate_up_exps.weight" in self._checkpoint.tensors
                role = "gate_up" if paired and role != "down" else role
                return {f"{block}ffn_{role}_exps.weight": stacked_shape(part, paired=paired)}
            case Linear(_, outputs, inputs):
                return {weight: (outputs, inputs)} | ({bias: (outputs,)} if part.bias else {})
            case Norm(_, size):
                return dict.fromkeys([weight, bias] if part.centered else [weight], (size,))
            case Table(_, rows, width):
                return {weight: (rows, width)}
            case Vector(_, shape):
                renamed = next((block + v for k, v in _RENAMED.items() if own.endswith(k)), None)
                usual = weight if name != own else self._map.get_name(own, (".weight", ".bias"))
                return {renamed or usual or own: shape}
