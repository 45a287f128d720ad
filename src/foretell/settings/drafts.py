"""What `draft=` can be."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core import checks
from foretell.settings.declaration import Setting, check_fields

QUANTIZED = ("int8", "int4", "q4")  # only on the native back end
MOST_DRAFTED = 256
OWN_HEAD = "self:mtp"  # the layer for multi-token prediction that the target's checkpoint holds

Location = str | os.PathLike[str]  # a hub id or a folder
Weights = Annotated[
    str | None, Setting("Hold the weights as", choices=("f32", "bf16", "f16", *QUANTIZED))
]
Backend = Annotated[str, Setting("One of", choices=("auto", "native", "torch"))]
Device = Annotated[str, Setting("auto, cpu or gpu; on torch, cuda or mps.")]


@dataclass(frozen=True)
class Lookup:
    """Copy what followed an earlier occurrence of the last tokens.

    With neither setting it also counts matches of every length and recycles the target's own
    predictions. With either, it is classic prompt lookup: the latest occurrence of the last `ngram`
    tokens, and the `length` tokens after it.
    """

    ngram: Annotated[int | None, Setting("Tokens that lookup must match.", 1, 64)] = None
    length: Annotated[int | None, Setting("Tokens that lookup copies.", 1, MOST_DRAFTED)] = None

    def __post_init__(self) -> None:
        check_fields(self)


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
    weights: Weights = None
    exit_layer: Annotated[int | None, Setting("Run the draft's first N layers.", 1)] = None
    skip_layers: Sequence[int] = ()
    gamma: Annotated[int | None, Setting("Draft a chain of this length.", 1, MOST_DRAFTED)] = None
    confidence: Annotated[float | None, Setting("End a chain below this probability.", 0, 1)] = None
    backend: Backend = "auto"
    device: Device = "auto"
    tokenizer: Any = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.skip_layers, Iterable):
            raise checks.refusal("skip_layers", "a list of layers", self.skip_layers)
        skipped = {checks.integer("each of skip_layers", layer, 0) for layer in self.skip_layers}
        object.__setattr__(self, "skip_layers", tuple(sorted(skipped)))

    @property
    def name(self) -> str:
        return name_of(self.model)


Single = Location | Lookup | DraftModel
Draft = Single | Sequence[Single] | None


def parts_of(draft: Draft) -> tuple[Lookup | DraftModel | Literal["auto"], ...]:
    """Reserved names win over folders."""
    match draft:
        case None | "none":
            return ()
        case "lookup":
            return (Lookup(),)
        case "auto":
            return ("auto",)
        case Lookup() | DraftModel():
            return (draft,)
        case str() | os.PathLike():
            return (DraftModel(draft),)
        case [*drafts]:
            return tuple(part for each in drafts for part in parts_of(each))
    raise checks.refusal("draft", "a name, a Lookup, a DraftModel or a list of them", draft)


def name_of(model: Any) -> str:
    if isinstance(model, Folder | GgufCheckpoint):
        return model.name
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    return str(getattr(model, "name_or_path", None) or type(model).__name__)


def describe(parts: Sequence[Lookup | DraftModel]) -> str:
    return "+".join(p.name if isinstance(p, DraftModel) else "lookup" for p in parts) or "none"
