"""A model's config as plain data, under the names that transformers uses."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


class ModelConfig(SimpleNamespace):
    """`per_layer` has, by a layer's index, the fields that differ in it."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        vars(self).update({"per_layer": {}, **fields})
        if isinstance(text := fields.get("text_config"), dict):
            self.text_config = ModelConfig(text)

    def get_text_config(self) -> "ModelConfig":
        return getattr(self, "text_config", None) or self

    def of_layer(self, index: int) -> "ModelConfig":
        return ModelConfig(vars(self) | self.per_layer.get(str(index), {}))

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))
