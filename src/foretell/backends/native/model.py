"""The engine behind the Model protocol."""

import os
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import DeltaNet, Description
from foretell.architectures.families import describe
from foretell.architectures.loading import open_source
from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import check_memory, default_threads, free_memory
from foretell.backends.native import _core
from foretell.backends.native.assembly import Assembly
from foretell.backends.native.formats import (
    formats_for,
    memory_needed,
    report_widened,
    stored_format,
)
from foretell.backends.native.identity import identity
from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.prefetch import tune
from foretell.backends.native.weights import Weights, shared_table
from foretell.checkpoints.adapter import NO_CHANGES, Adapter, Changes, LowRank
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.names import report_unused
from foretell.core import checks
from foretell.core.errors import ForetellError, explained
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

    def __init__(
        self, weights: Weights, layers: Sequence[int], terms: Mapping[str, LowRank], files: object
    ) -> None:
        """`files` changes whenever those that it was read from do."""
        self.assembly = assembly = Assembly(weights, layers, terms)
        self.weights = weights
        self.vocab_size = weights.description.head.outputs
        self.context = min(weights.description.context, _core.LONGEST_SEQUENCE)
        self.weight_bytes = assembly.weight_bytes
        self._decoder = assembly.decoder
        self._terms = terms
        self.is_recurrent = weights.description.is_recurrent
        has_window = any(each.window for each in weights.description.attentions)
        self.is_dense = not (self.is_recurrent or has_window)
        self._made_from = (files, layers)

    @staticmethod
    def load(
        checkpoint: Checkpoint | GgufCheckpoint,
        processor: Processor,
        format: str | None = None,
        layers: LayerChoice = ALL_LAYERS,
        adapter: Adapter | None = None,
        *,
        merge: bool = False,
        wanted_context: int | None = None,
        cache: str | None = None,
    ) -> "NativeModel":
        """`format` is None to keep what is stored. With `merge`, the adapter becomes part of the
        weights."""
        name, description = checkpoint.name, describe(checkpoint, wanted_context)
        kept = _kept(name, description, layers)
        parts, changes = description.parts(kept), _changes(name, description, adapter)
        if isinstance(checkpoint, Checkpoint) and not checkpoint.is_downloaded:
            stored = checkpoint.declared_format
            expected = formats_for(description, parts, format or stored, lambda _: stored)
            check_memory(name, memory_needed(expected))
        with explained(f"cannot load {name}"):
            source = open_source(checkpoint, description, parts)
            report_unused(name, source.unused(description))
            chosen = format or stored_format(source, parts)
            formats = formats_for(description, parts, chosen, source.format_of)
            check_memory(name, memory_needed(formats, shared_table(description, source, formats)))
            if not format:
                report_widened(name, source, formats)
            packed = changes if merge else changes._replace(terms={})
            weights = Weights(name, description, source, parts, processor, formats, packed, cache)
            tune(processor, weights.matrices)
            files = (checkpoint.stamps, adapter and adapter.stamp, merge)
            return NativeModel(weights, kept, {} if merge else changes.terms, files)

    def sharing_weights(self, layers: LayerChoice, adapter: Adapter | None) -> "NativeModel":
        """A model over the same memory. An adapter's low-rank terms replace this model's."""
        name, description = self.weights.name, self.weights.description
        terms = _changes(name, description, adapter).terms or self._terms
        files = (self._made_from, adapter and adapter.stamp)
        return NativeModel(self.weights, _kept(name, description, layers), terms, files)

    @property
    def identity(self) -> str:
        """Models for which it is equal give the same bits."""
        return identity(self.weights, self._made_from)

    @property
    def cache_bytes(self) -> int:
        return self._decoder.cache_bytes

    def free_memory(self) -> int:
        return free_memory()

    def new_cache(self) -> _core.Cache:
        return self._decoder.new_cache()

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[NativeLogits]:
        weights, description = self.weights, self.weights.description
        tokens = [token for step in steps for token in step.tree.tokens]
        hidden = weights.look_up(description.embeddings, tokens)
        if description.positions:
            hidden += weights.look_up(description.positions, _positions(steps))
        side = weights.look_up(description.side.table, tokens) if description.side else None
        batch = [(step.cache, step.tree.parents, step.scored) for step in steps]
        logits, tapped = self._decoder.forward(batch, hidden, side, taps, None, shortlist_of(steps))
        scored_ends = accumulate(step.scored for step in steps)
        node_ends = accumulate(len(step.tree) for step in steps)
        return [
            NativeLogits(
                weights.processor,
                logits[scored - step.scored : scored],
                dict(zip(taps, tapped[:, nodes - len(step.tree) : nodes], strict=True)),
            )
            for step, scored, nodes in zip(steps, scored_ends, node_ends, strict=True)
        ]


def shortlist_of(steps: Sequence[Step]) -> NDArray[np.bool_] | None:
    """The output layer is read once for all the steps."""
    masks = [step.shortlist for step in steps if step.shortlist is not None]
    return reduce(np.logical_or, masks) if masks and len(masks) == len(steps) else None


def _positions(steps: Sequence[Step]) -> list[int]:
    positions = []
    for cache, tree, *_ in steps:
        assert isinstance(cache, _core.Cache)
        positions += cache.positions(tree.parents)
    return positions


def _kept(name: str, description: Description, layers: LayerChoice) -> list[int]:
    shares = any(mixer.shared_layer is not None for mixer in description.attentions)
    if shares and layers != ALL_LAYERS:
        raise ForetellError(f"the layers of {name} share keys and values, so none can be skipped")
    return layers.among(len(description.layers))


def _changes(name: str, description: Description, adapter: Adapter | None) -> Changes:
    if adapter is None:
        return NO_CHANGES
    changes = adapter.fit(name, description.linear_shapes(), description.unused)
    mixers = (layer.mixer for layer in description.layers)
    tiled = (mixer for mixer in mixers if isinstance(mixer, DeltaNet) and mixer.tiled)
    if any(part.name in changes.terms for mixer in tiled for part in mixer.parts()):
        raise ForetellError(f"{adapter.name} changes heads that the GGUF file {name} has reordered")
    if description.tied and description.head.name in changes.weights:  # as happens in PEFT
        tied = {description.embeddings.name: changes.weights[description.head.name]}
        return changes._replace(weights={**changes.weights, **tied})
    return changes
