"""What `draft=` can be."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core import checks

WEIGHTS = ("f32", "bf16", "f16", "int8", "int4", "q4")
QUANTIZED = WEIGHTS[3:]  # only on the native back end
BACKENDS = ("auto", "native", "torch")
MOST_DRAFTED = 256
OWN_HEAD = "self:mtp"  # the layer for multi-token prediction that the target's checkpoint holds

Location = str | os.PathLike[str]  # a hub id or a folder


def check_placement(weights: str | None, backend: str, device: str) -> None:
    if weights is not None:
        checks.one_of("weights", weights, WEIGHTS)
    checks.one_of("backend", backend, BACKENDS)
    if not isinstance(device, str):
        raise checks.refusal("device", 'a name such as "cpu" or "cuda:0"', device)


@dataclass(frozen=True)
class Lookup:
    """Copy what followed an earlier occurrence of the last tokens.

    With neither setting it also counts matches of every length and recycles the target's own
    predictions. With either, it is classic prompt lookup: the latest occurrence of the last `ngram`
    tokens, and the `length` tokens after it.
    """

    ngram: int | None = None
    length: int | None = None

    def __post_init__(self) -> None:
        checks.optional_integer("ngram", self.ngram, 1, 64)
        checks.optional_integer("length", self.length, 1, MOST_DRAFTED)


@dataclass(frozen=True)
class DraftModel:
    """A model that drafts: a hub id, a folder, a loaded transformers model, or "self".

    It may be a trained head for the target, and "self:mtp" is one that the target itself holds.

    `exit_layer=N` runs the first N layers, and `skip_layers` counts from zero. `gamma` asks for a
    chain of that length. `confidence` ends a chain when the draft's best probability is lower.
    """

    model: Any
    _: KW_ONLY
    adapter: Location | None = None
    weights: str | None = None
    exit_layer: int | None = None
    skip_layers: Sequence[int] = ()
    gamma: int | None = None
    confidence: float | None = None
    backend: str = "auto"
    device: str = "auto"
    tokenizer: Any = None

    def __post_init__(self) -> None:
        check_placement(self.weights, self.backend, self.device)
        checks.optional_integer("exit_layer", self.exit_layer, 1)
        checks.optional_integer("gamma", self.gamma, 1, MOST_DRAFTED)
        if self.confidence is not None:
            checks.number("confidence", self.confidence, 0, 1)
        if not isinstance(self.skip_layers, Iterable):
            raise checks.refusal("skip_layers", "a list of layers", self.skip_layers)
        skipped = {checks.integer("each of skip_layers", layer, 0) for layer in self.skip_layers}
        object.__setattr__(self, "skip_layers", tuple(sorted(skipped)))

    @property
    def name(self) -> str:
        return name_of(self.model)


Single = Location | Lookup | DraftModel
Draft = Single | Sequence[Single] | None


def name_of(model: Any) -> str:
    if isinstance(model, Folder | GgufCheckpoint):
        return model.name
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    return str(getattr(model, "name_or_path", None) or type(model).__name__)


def describe(parts: Sequence[Lookup | DraftModel]) -> str:
    return "+".join(p.name if isinstance(p, DraftModel) else "lookup" for p in parts) or "none"
