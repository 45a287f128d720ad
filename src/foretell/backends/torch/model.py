"""A transformers model behind the Model protocol."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.torch.cache import TorchCache
from foretell.backends.torch.logits import TorchLogits
from foretell.backends.torch.masks import tree_inputs, windows_of
from foretell.backends.torch.probes import check_rollback, runs_trees
from foretell.backends.torch.variants import variant
from foretell.checkpoints.adapter import Adapter
from foretell.core.protocols import Cache, Step
from foretell.core.tree import Tree

_UNBOUNDED_CONTEXT = 32_768  # for a model whose config names no limit


def context_of(config: Any) -> int:
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        # Past this, a whole pass changes its frequencies, so a draft would change the text.
        return int(rotary["original_max_position_embeddings"])
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return int(next(filter(None, limits), _UNBOUNDED_CONTEXT))


class TorchModel:
    backend = "torch"

    def __init__(
        self,
        original: Any,
        name: str,
        layers: LayerChoice = ALL_LAYERS,
        adapter: Adapter | None = None,
    ) -> None:
        self._original, self._name, self._adapter = original, name, adapter
        self.module = variant(original, name, layers, adapter)
        config = self.module.config.get_text_config()
        self.context = context_of(config)
        self.weight_bytes = sum(weights.nbytes for weights in self.module.parameters())
        self.windows = windows_of(config)
        self.embeddings: torch.Tensor = self.module.get_input_embeddings().weight
        self.device = str(self.embeddings.device)
        self._arguments = inspect.signature(self.module.forward).parameters

        self.vocab_size = check_rollback(self, name, self.module.config)
        self.takes_trees = False
        masked = config._attn_implementation in ("sdpa", "eager")
        if masked and self.windows and "position_ids" in self._arguments:
            with suppress(Exception):  # a model that cannot take the mask fails in its own way
                self.takes_trees = runs_trees(self, self.embeddings.dtype)

    def sharing_weights(self, layers: LayerChoice, adapter: Adapter | None) -> "TorchModel":
        """A model over the same memory. An adapter given here replaces this model's."""
        return TorchModel(self._original, self._name, layers, adapter or self._adapter)

    def new_cache(self) -> Cache:
        return TorchCache()

    @torch.inference_mode()
    def forward(self, steps: Sequence[Step]) -> list[TorchLogits]:
        outputs = []
        for cache, tree, scored in steps:
            logits = self._run(cache, tree, max(1, scored))
            outputs.append(TorchLogits(logits[len(logits) - scored :].float()))
        return outputs

    def _run(self, cache: Cache, tree: Tree, scored: int) -> torch.Tensor:
        assert isinstance(cache, TorchCache)
        parents = [*cache.parents, *tree.parents]
        inputs: dict[str, Any] = {"use_cache": True}
        # transformers is renaming this argument, and warns at the old name where it has the new.
        inputs["cache" if "cache" in self._arguments else "past_key_values"] = cache.inner
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = scored
        if self.windows and parents != list(range(-1, len(parents) - 1)):
            inputs["position_ids"], inputs["attention_mask"] = tree_inputs(
                cache.length, parents, len(tree), self.windows, self.embeddings
            )
        tokens = torch.tensor([tree.tokens], device=self.embeddings.device)
        logits: torch.Tensor = self.module(input_ids=tokens, **inputs).logits[0]
        cache.parents = parents
        return logits
