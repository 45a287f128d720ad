"""A description's weights, from a GGUF file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.backends.native.description import Description, Linear, Norm, Part, Scalar, Table
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.configs import PERMUTED
from foretell.checkpoints.gguf.file import FLOATS, Blocks, Tensor
from foretell.checkpoints.names import report_unused
from foretell.checkpoints.tensors import check_finite
from foretell.core.errors import ForetellError
from foretell.core.sampling import Floats


def _shapes(part: Part) -> dict[str, tuple[int, ...]]:
    match part:
        case Linear(_, outputs, inputs):
            return {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if part.bias else {})
        case Norm(_, size):
            return dict.fromkeys(["weight", "bias"] if part.centered else ["weight"], (size,))
        case Table(_, rows, width):
            return {"weight": (rows, width)}
        case Scalar():
            return {"weight": (1,)}


class GgufSource:
    """The converter has transposed what needs it, and added their 1 to Gemma's norms."""

    def __init__(
        self, checkpoint: GgufCheckpoint, description: Description, parts: list[Part]
    ) -> None:
        import gguf

        architecture = next(
            k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == checkpoint.architecture
        )
        names = gguf.get_tensor_name_map(architecture, len(description.layers))
        self.tied = description.tied
        self._checkpoint = checkpoint
        self._names = {part: names.get_name(str(part.name)) for part in description.parts()}
        self._names[description.head] = "token_embd" if self.tied else "output"
        self._head_dims = {
            part: layer.mixer.head_dim
            for layer in (description.layers if checkpoint.architecture in PERMUTED else ())
            for part in layer.mixer.inputs[:2]
        }
        for part in parts:
            for kind, shape in _shapes(part).items():
                if (stored := self._tensor(part, kind).shape) != shape:
                    raise ForetellError(
                        f"the tensor {self._names[part]}.{kind} of {checkpoint.name} has shape "
                        f"{stored}, but its metadata asks for {shape}"
                    )
        known = {f"{self._names[part]}.{kind}" for part in self._names for kind in _shapes(part)}
        known |= {f"{names.get_name(module)}.weight" for module in description.unused}
        others = (name for name in checkpoint.tensors if not name.startswith("rope_f"))
        report_unused(checkpoint.name, set(others) - known)

    def format_of(self, part: Linear | Table) -> str:
        stored = self._tensor(part, "weight").type
        return stored.lower() if stored in FLOATS else stored

    def matrix(self, part: Linear | Table) -> NDArray[Any] | Blocks:
        stored = self._tensor(part, "weight").read()
        if isinstance(stored, Blocks):
            return stored._replace(data=self._in_order(part, stored.data))
        return self._in_order(part, stored)

    def weights(self, part: Norm | Scalar) -> Floats:
        return self._floats(part, "weight")

    def bias(self, part: Linear | Norm) -> Floats:
        return self._in_order(part, self._floats(part, "bias"))

    def _in_order(self, part: Part, rows: NDArray[Any]) -> NDArray[Any]:
        """As transformers has them, with each head's halves apart."""
        if part not in self._head_dims:
            return rows
        assert isinstance(part, Linear)
        return (
            rows.reshape(-1, self._head_dims[part] // 2, 2, *rows.shape[1:])
            .swapaxes(1, 2)
            .reshape(rows.shape)
        )

    def _floats(self, part: Part, kind: str) -> Floats:
        stored = self._tensor(part, kind).read()
        values = stored.floats() if isinstance(stored, Blocks) else stored.astype(np.float32)
        check_finite(values, f"the tensor {self._names[part]}.{kind} of {self._checkpoint.name}")
        return values

    def _tensor(self, part: Part, kind: str) -> Tensor:
        name = f"{self._names[part] or part.name}.{kind}"
        if name not in self._checkpoint.tensors:
            raise ForetellError(f"{self._checkpoint.name} lacks the tensor {name}")
        return self._checkpoint.tensors[name]
