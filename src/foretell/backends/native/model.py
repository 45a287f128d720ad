"""The engine behind the Model protocol."""

import os
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import default_threads
from foretell.backends.native import _core
from foretell.backends.native.architecture import FUSED, HEAD, Architecture, in_layer
from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.weights import FINAL_NORM, Modules, Weights, modules_of, pack
from foretell.checkpoints.adapter import Adapter
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.core import checks
from foretell.core.errors import explained
from foretell.core.protocols import Step

Processor = _core.Processor


def new_processor(threads: int | None = None) -> Processor:
    available = _core.instruction_sets()
    chosen = os.environ.get("FORETELL_ISA") or available[0]
    checks.one_of("FORETELL_ISA, on this processor,", chosen, available)
    with explained("cannot start the threads"):
        return Processor(chosen, threads or default_threads())


class NativeModel:
    backend = "native"
    device = "cpu"
    takes_trees = True

    def __init__(self, weights: Weights, layers: Sequence[int], adapter: Adapter | None) -> None:
        architecture = weights.architecture
        self.weights = weights
        self.vocab_size = architecture.vocab_size
        self.context = architecture.context
        self.weight_bytes = 0
        self._adapter = adapter
        self._outputs = {name: shape[0] for name, shape in architecture.linear_shapes().items()}
        shape = _core.Shape(
            heads=architecture.heads,
            kv_heads=architecture.kv_heads,
            head_dim=architecture.head_dim,
            epsilon=architecture.epsilon,
            frequencies=architecture.rotation.frequencies.tolist(),
            rotation_scale=architecture.rotation.scale,
            wide_cache=weights.format == "f32",
        )
        self._transformer = _core.Transformer(
            weights.processor,
            shape,
            [self._layer(index) for index in layers],
            self._vector(f"{FINAL_NORM}.weight"),
            self._linear((HEAD,)),
        )

    @staticmethod
    def load(
        checkpoint: Checkpoint,
        processor: Processor,
        format: str | None = None,
        layers: LayerChoice = ALL_LAYERS,
        adapter: Adapter | None = None,
        *,
        merge: bool = False,
    ) -> "NativeModel":
        """With `merge`, the adapter becomes part of the weights."""
        architecture = Architecture.of(checkpoint)
        kept = layers.among(len(architecture.windows))
        if adapter:
            adapter.check_fit(checkpoint.name, architecture.linear_shapes())
        merged, separate = (adapter, None) if merge else (None, adapter)
        with explained(f"cannot load {checkpoint.name}"):
            weights = Weights(checkpoint, architecture, processor, format, kept, merged)
            return NativeModel(weights, kept, separate)

    def sharing_weights(self, layers: LayerChoice, adapter: Adapter | None) -> "NativeModel":
        """A model over the same memory. An adapter given here replaces this model's."""
        architecture = self.weights.architecture
        if adapter:
            adapter.check_fit(self.weights.name, architecture.linear_shapes())
        kept = layers.among(len(architecture.windows))
        return NativeModel(self.weights, kept, adapter or self._adapter)

    def new_cache(self) -> _core.Cache:
        return self._transformer.new_cache()

    def forward(self, steps: Sequence[Step]) -> list[NativeLogits]:
        tokens = [token for step in steps for token in step.tree.tokens]
        logits = self._transformer.forward(
            [(step.cache, step.tree.parents, step.scored) for step in steps],
            self.weights.embeddings[tokens].astype(np.float32),
        )
        ends = accumulate(step.scored for step in steps)
        return [
            NativeLogits(self.weights.processor, logits[end - step.scored : end])
            for step, end in zip(steps, ends, strict=True)
        ]

    def _layer(self, index: int) -> _core.Layer:
        def norm(module: str) -> list[float]:
            return self._vector(f"{in_layer(index, module)}.weight")

        return _core.Layer(
            attention_norm=norm("input_layernorm"),
            query_norm=norm("self_attn.q_norm"),
            key_norm=norm("self_attn.k_norm"),
            window=self.weights.architecture.windows[index],
            mlp_norm=norm("post_attention_layernorm"),
            **{role: self._linear(modules_of(index, role)) for role in FUSED},
        )

    def _linear(self, modules: Modules) -> _core.Linear:
        matrix = self.weights.matrices[modules]
        self.weight_bytes += matrix.nbytes
        terms = self._adapter.terms if self._adapter else {}
        adapters, offset = [], 0
        for module in modules:
            if module in terms:
                down, up = (pack(self.weights.processor, [part], "f32") for part in terms[module])
                adapters.append(_core.LowRank(down, up, offset))
            offset += self._outputs[module]
        bias = [value for module in modules for value in self._vector(f"{module}.bias")]
        return _core.Linear(matrix, bias, adapters)

    def _vector(self, name: str) -> list[float]:
        """Empty if the architecture has no such norm or bias."""
        vector = self.weights.vectors.get(name)
        return [] if vector is None else list(vector.tolist())
