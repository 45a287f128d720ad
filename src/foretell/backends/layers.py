"""Which of a model's layers a draft runs."""

from dataclasses import dataclass

from foretell.core.errors import ForetellError


@dataclass(frozen=True)
class LayerChoice:
    exit_layer: int | None = None
    skip_layers: tuple[int, ...] = ()

    def among(self, count: int) -> list[int]:
        if (self.exit_layer or 0) > count:
            raise ForetellError(f"exit_layer is {self.exit_layer}, but there are {count} layers")
        if any(layer >= count for layer in self.skip_layers):
            raise ForetellError(
                f"skip_layers holds {max(self.skip_layers)}, but the layers are 0 to {count - 1}"
            )
        kept = [layer for layer in range(self.exit_layer or count) if layer not in self.skip_layers]
        if not kept:
            raise ForetellError("the draft must keep at least one layer")
        return kept


ALL_LAYERS = LayerChoice()
