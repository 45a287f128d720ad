"""A transformers model behind the Model protocol."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import free_memory
from foretell.backends.torch import probes
from foretell.backends.torch.cache import TorchCache, Usage
from foretell.backends.torch.logits import TorchLogits
from foretell.backends.torch.masks import as_masks, lay_out, windows_of
from foretell.backends.torch.state_cache import StateCache
from foretell.backends.torch.variants import variant
from foretell.checkpoints.adapter import Adapter
from foretell.core.errors import ForetellError, explained
from foretell.core.protocols import Cache, Step
from foretell.core.tree import Tree

# All but cuDNN's, which plans anew for every shape, and each round has another.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_STATE_NAMES = ("cache_params", "state")
_CACHE_NAMES = ("cache", *_STATE_NAMES, "past_key_values")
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
        self._original, self.name, self._adapter = original, name, adapter
        self._usage = Usage()
        self.module = variant(original, name, layers, adapter)
        config = self.module.config.get_text_config()
        self.context = context_of(config)
        self.weight_bytes = sum(weights.nbytes for weights in self.module.parameters())
        self.windows = windows_of(config)
        self.embeddings: torch.Tensor = self.module.get_input_embeddings().weight
        self.device = str(self.embeddings.device)
        self._arguments = inspect.signature(self.module.forward).parameters
        # transformers is renaming this argument, and warns at the old name where it has the new.
        self._cache_argument = next(
            (n for n in _CACHE_NAMES if n in self._arguments), "past_key_values"
        )
        self._takes_chains = True  # after a recurrent state, rather than a token at a time
        with explained(f"cannot run {name}"):
            self._choose_cache()
        self.takes_trees = False
        masked = config._attn_implementation in ("sdpa", "eager")
        if masked and not self.is_recurrent and self.windows and "position_ids" in self._arguments:
            with suppress(Exception):  # a model that cannot take the mask fails in its own way
                self.takes_trees = probes.runs_trees(self, self.embeddings.dtype)
        self._prepare()

    def sharing_weights(self, layers: LayerChoice, adapter: Adapter | None) -> Self:
        """A model over the same memory. An adapter given here replaces this model's."""
        return type(self)(self._original, self.name, layers, adapter or self._adapter)

    @property
    def cache_bytes(self) -> int:
        return sum(self._usage.by_cache.copy().values())

    def free_memory(self) -> int:
        if not self.embeddings.is_cuda:  # Apple's GPUs share the host's memory
            return free_memory()
        device = self.embeddings.device
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + pooled

    @property
    def is_dense(self) -> bool:
        return not self.is_recurrent

    def new_cache(self) -> Cache:
        return StateCache(self._usage) if self.is_recurrent else TorchCache(self._usage)

    @torch.no_grad()
    @sdpa_kernel(_ATTENTION_KERNELS)
    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[TorchLogits]:
        outputs = []
        for cache, tree, scored, _ in steps:
            assert isinstance(cache, TorchCache | StateCache)
            try:
                if isinstance(cache, StateCache):
                    logits = cache.run(self._advance, tree.tokens, max(1, scored))
                else:
                    logits = self._run(cache, tree, max(1, scored))
            except torch.OutOfMemoryError as error:
                raise MemoryError from error
            finally:
                cache.count_bytes()
            outputs.append(TorchLogits(logits[len(logits) - scored :].float()))
        if not self.embeddings.is_cpu:  # or the policy would time the launches and not the work
            torch.accelerator.synchronize(self.embeddings.device)
        return outputs

    def _choose_cache(self) -> None:
        """Keys and values are cut back in place. Any other state is restored from a copy."""
        has_state = self._cache_argument in _STATE_NAMES
        self.is_recurrent = has_state or not probes.holds_only_keys(self.module.config)
        expected = probes.first_logits(self, self.name)
        self.vocab_size = len(expected)
        if not self.is_recurrent and probes.rolls_back(self):
            return
        self.is_recurrent = True
        for self._takes_chains in (True, False):
            with suppress(RuntimeError, ValueError):
                continues = probes.continues(self, expected, self.embeddings.dtype)
                if continues and probes.rolls_back(self):
                    return
        raise ForetellError(
            f"{self.name} keeps state outside its cache, which cannot be rolled back after a "
            "wrong guess"
        )

    def _advance(self, state: Any, tokens: Sequence[int], scored: int) -> tuple[torch.Tensor, Any]:
        rows, size = [], len(tokens) if self._takes_chains or state is None else 1
        inputs = {"logits_to_keep": scored} if "logits_to_keep" in self._arguments else {}
        for start in range(0, len(tokens), size):
            ids = torch.tensor([tokens[start : start + size]], device=self.device)
            outputs = self.module(
                input_ids=ids, use_cache=True, **{self._cache_argument: state}, **inputs
            )
            state = next((s for s in map(outputs.get, _CACHE_NAMES) if s is not None), None)
            rows.append(outputs.logits[0])
        return torch.cat(rows), state

    def _prepare(self) -> None:
        """A hook for subclasses, called once the model has been probed."""

    @torch.inference_mode()
    def _run(self, cache: TorchCache, tree: Tree, scored: int) -> torch.Tensor:
        """The logits of at least the last `scored` nodes."""
        parents = [*cache.parents, *tree.parents]
        inputs: dict[str, Any] = {"use_cache": True, self._cache_argument: cache.exposed()}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = scored
        if self.windows and parents != list(range(-1, len(parents) - 1)):
            arrays = lay_out(cache.length, parents, len(tree), self.windows, cache.used + len(tree))
            positions, visible = (torch.as_tensor(each).to(self.device) for each in arrays)
            inputs["position_ids"] = positions[None]
            inputs["attention_mask"] = as_masks(visible, self.windows, self.embeddings.dtype)
        tokens = torch.tensor([tree.tokens], device=self.device)
        logits: torch.Tensor = self.module(input_ids=tokens, **inputs).logits[0]
        cache.parents = parents
        return logits
