"""Where the weights of a description's parts come from."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import (
    Attention,
    Description,
    Linear,
    Norm,
    Part,
    Table,
    Vector,
)
from foretell.checkpoints import scaled
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.file import Blocks
from foretell.checkpoints.names import bare
from foretell.core.errors import ForetellError, UnsupportedModelError
from foretell.core.sampling import Floats


class WeightSource(Protocol):
    """A file format's view of a model. It knows nothing of kernels."""

    tied: bool  # the head and the embeddings are stored as one matrix

    def unused(self, description: Description, *others: Part) -> list[str]:
        """The tensors of neither its parts nor the others, but for those known to be idle."""

    def format_of(self, part: Linear | Table) -> str:
        """The format in which it is stored, such as "bf16" or "Q4_K"."""

    def matrix(self, part: Linear | Table) -> NDArray[Any] | Blocks:
        """[outputs, inputs], or [rows, width]. It may be a view of a file."""

    def weights(self, part: Norm | Vector) -> Floats:
        """As they are to be applied: with any offset added."""

    def bias(self, part: Linear | Norm) -> Floats: ...


def shapes(part: Part, name: str) -> dict[str, tuple[int, ...]]:
    """The tensors that hold a part under that name, its weights first."""
    weight, bias = f"{name}.weight", f"{name}.bias"
    match part:
        case Linear(_, outputs, inputs):
            shape = (inputs, outputs) if part.transposed else (outputs, inputs)
            return {weight: shape} | ({bias: (outputs,)} if part.bias else {})
        case Norm(_, size):
            return dict.fromkeys([weight, bias] if part.centered else [weight], (size,))
        case Table(_, rows, width):
            return {weight: (rows, width)}
        case Vector(_, shape):
            return {name: shape}


def stacked_shapes(
    part: Linear, weight: str, bias: str, *, paired: bool
) -> dict[str, tuple[int, ...]]:
    """Of the tensors that hold all of a layer's experts. If `paired`, gates and ups share them."""
    assert part.expert
    rows = (part.expert.count, part.outputs * (2 if paired and part.expert.pairing else 1))
    return {weight: (*rows, part.inputs)} | ({bias: rows} if part.bias else {})


def own_rows(part: Part, rows: NDArray[Any]) -> NDArray[Any]:
    """An expert's gate or its up projection, of the rows that hold both."""
    if not (isinstance(part, Linear) and part.expert and len(rows) > part.outputs):
        return rows
    half = int(part.expert.role == "up")
    return rows[half::2] if part.expert.pairing == "alternating" else np.split(rows, 2)[half]


def of_expert(part: Part, stored: NDArray[Any], dimensions: int) -> NDArray[Any]:
    """An expert's matrix or bias, if this is a stack of them."""
    if stored.ndim > dimensions and isinstance(part, Linear) and part.expert:
        return stored[part.expert.index]  # type: ignore[no-any-return]
    return stored


class Interleaving:
    """Where a file has the values that RoPE pairs side by side, it puts them half a head apart."""

    def __init__(self, attentions: Iterable[Attention]) -> None:
        self._head_dims = {
            part: mixer.head_dim
            for mixer in attentions
            for part in (*mixer.inputs[:2], mixer.query_norm, mixer.key_norm)
        }

    def undo(self, part: Part, rows: NDArray[Any]) -> NDArray[Any]:
        if not isinstance(part, Linear | Norm) or part not in self._head_dims:
            return rows
        pairs = rows.reshape(-1, self._head_dims[part] // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)


class SafetensorsSource:
    """Checks every tensor that `parts` need before any is read."""

    def __init__(self, checkpoint: Checkpoint, description: Description, parts: list[Part]) -> None:
        self._checkpoint = checkpoint
        self._in_order = Interleaving(description.attentions * description.interleaved).undo
        self._tensors = tensors = checkpoint.text_tensors
        self._scaled = scaled.find(tensors, checkpoint.quantization_config)
        self._stored = {bare(name): name for name in (*tensors.shapes, *self._scaled)}
        pair = [bare(f"{part.name}.weight") for part in (description.embeddings, description.head)]
        held = [self._stored[name] for name in pair if name in self._stored]
        self.tied = description.tied and len(held) == 1
        if self.tied:
            self._stored |= dict.fromkeys(pair, held[0])

        for name, shape in (item for part in parts for item in self._shapes(part).items()):
            self._require(self._stored.get(bare(name), name), shape)

    def _require(self, stored: str, shape: tuple[int, ...]) -> None:
        model = self._checkpoint.name
        if quantized := self._scaled.get(stored):
            if quantized.shape != shape:
                raise ForetellError(
                    f"the tensor {stored} of {model} has shape {quantized.shape}, "
                    f"but its config asks for {shape}"
                )
        elif (dtype := self._tensors.dtypes.get(stored, "F32")) in ("F32", "F16", "BF16"):
            self._tensors.require(stored, shape)
        else:
            raise UnsupportedModelError(
                f"the native back end does not read {dtype}, in which {model} stores {stored}"
            )

    def unused(self, description: Description, *others: Part) -> list[str]:
        parts = (*description.parts(), *others)
        known = {bare(name) for part in parts for name in self._shapes(part)}
        for name, quantized in self._scaled.items():
            known.update(map(bare, quantized.names if bare(name) in known else ()))
        idle = tuple(f"{bare(module)}." for module in description.unused)
        unknown = (name for name in self._tensors.shapes if bare(name) not in known)
        return [n for n in unknown if not (bare(n).startswith(idle) or self._checkpoint.is_idle(n))]

    def format_of(self, part: Linear | Table) -> str:
        name = self._name(part, 0)
        quantized = self._scaled.get(name)
        return quantized.format if quantized else self._tensors.dtypes[name].lower()

    def matrix(self, part: Linear | Table) -> NDArray[Any] | Blocks:
        name, expert = self._name(part, 0), part.expert if isinstance(part, Linear) else None
        if quantized := self._scaled.get(name):
            stored = quantized.read(expert.index if expert else 0)
        else:
            stored = of_expert(part, self._tensors.read(name), 2)
        if isinstance(stored, Blocks):
            return stored._replace(data=self._in_order(part, own_rows(part, stored.data)))
        return self._in_order(
            part, own_rows(part, stored.T if self._is_transposed(part) else stored)
        )

    def weights(self, part: Norm | Vector) -> Floats:
        stored: Floats = self._in_order(part, self._tensors.read_floats(self._name(part, 0)))
        if isinstance(part, Vector) and part.logarithmic:
            return -np.exp(stored)
        if isinstance(part, Norm) and part.offset:
            return stored + np.float32(part.offset)
        return stored

    def bias(self, part: Linear | Norm) -> Floats:
        stored = self._tensors.read_floats(self._name(part, 1))
        return self._in_order(part, own_rows(part, of_expert(part, stored, 1)))

    def _name(self, part: Part, index: int) -> str:
        return self._stored[bare(list(self._shapes(part))[index])]

    def _shapes(self, part: Part) -> dict[str, tuple[int, ...]]:
        if not (
            isinstance(part, Linear) and part.expert and bare(part.expert.stack) in self._stored
        ):
            return shapes(part, str(part.name))
        stack = part.expert.stack
        found = stacked_shapes(part, stack, f"{stack}_bias", paired=True)
        count, rows, inputs = found[stack]
        return found | {stack: (count, inputs, rows)} if self._is_transposed(part) else found

    def _is_transposed(self, part: Linear | Table) -> bool:
        """Qwen3-VL's stacks come either way round, and transformers tells by their shape too."""
        if not isinstance(part, Linear):
            return False
        stack = self._stored.get(bare(part.expert.stack)) if part.expert else None
        shape = self._tensors.shapes.get(stack or "")
        return part.transposed or bool(shape and shape[-1] != part.inputs)
