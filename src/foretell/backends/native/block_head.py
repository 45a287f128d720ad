"""A head that drafts a block in one pass, behind the Model protocol."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from foretell.architectures.description import BlockHead
from foretell.backends.machine import free_memory
from foretell.backends.native import _core
from foretell.backends.native.block_cache import NativeBlockCache
from foretell.backends.native.head_weights import HeadWeights
from foretell.backends.native.identity import identity
from foretell.backends.native.logits import NativeLogits
from foretell.core.protocols import Logits, Step
from foretell.core.sampling import GREEDY, Floats


class NativeBlockHead:
    device = "cpu"
    takes_trees = True  # its guesses do, though a pass is one chain
    is_recurrent, is_dense = False, True

    def __init__(self, weights: HeadWeights, files: object) -> None:
        """`files` changes whenever those that it was read from do."""
        assert isinstance(weights.head, BlockHead)
        self._weights, self._head, self._files = weights, weights.head, files
        self._decoder, head = weights.assembly.decoder, weights.head
        self.vocab_size, self.taps = weights.target.vocab_size, head.taps
        self.mask_token, self.slots = head.mask_token, head.slots
        self.weight_bytes = weights.assembly.weight_bytes
        self.context = min(head.body.context, _core.LONGEST_SEQUENCE) - head.first_slot

        # The target's states give every layer's keys and values, and no queries.
        inputs = [mixer.inputs for mixer in head.body.attentions]
        self._keys_and_values = weights.assembly.projection(*(p for own in inputs for p in own[1:]))
        is_given = [[at > 0] * part.outputs for own in inputs for at, part in enumerate(own)]
        self._is_given = np.concatenate(is_given)

    @cached_property
    def identity(self) -> str:
        return identity(self._weights.own, (self._files, self._weights.target.identity))

    @property
    def cache_bytes(self) -> int:
        return self._decoder.cache_bytes

    def free_memory(self) -> int:
        return free_memory()

    def new_cache(self) -> NativeBlockCache:
        return NativeBlockCache(self._decoder.new_cache(), self.taps, self._write)

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list["NativeSlots"]:
        """A step has a node for each slot: the last token, and then masks. None stays pending."""
        head, weights = self._head, self._weights
        caches = [s.cache.write_keys() for s in steps if isinstance(s.cache, NativeBlockCache)]
        blocks = [(*step.tree.tokens, *[head.mask_token] * head.first_slot) for step in steps]
        batch = [
            (cache, range(-1, len(block) - 1), len(block) - head.first_slot)
            for cache, block in zip(caches, blocks, strict=True)
        ]
        hidden = weights.embed([token for block in blocks for token in block])
        wanted, shortlist = [head.SCORED_OUTPUT], weights.shortlist(steps)
        logits, (states,) = self._decoder.forward(batch, hidden, None, wanted, None, shortlist)
        for cache in caches:
            cache.keep([])
        own_logits = np.split(logits, [*accumulate(len(step.tree) for step in steps)])
        own_states = np.split(states, [*accumulate(map(len, blocks))])
        return [
            NativeSlots(weights, head, values, rows[head.first_slot :])
            for values, rows in zip(own_logits[:-1], own_states, strict=False)
        ]

    def _write(self, keys: _core.Cache, tapped: Floats) -> None:
        head, weights = self._head, self._weights
        states = weights.own.normalize(head.state_norm, weights.project(head.fuse, tapped))
        inputs = np.zeros((len(states), len(self._is_given)), np.float32)
        inputs[:, self._is_given] = self._keys_and_values.apply(weights.processor, states)
        self._decoder.write(keys, inputs)
        keys.keep(range(len(states)))


class NativeSlots(NativeLogits):
    """A block's logits, over the head's own outputs and before any correction."""

    def __init__(self, weights: HeadWeights, head: BlockHead, values: Floats, states: Floats):
        super().__init__(weights.processor, values)
        self._weights, self._head, self._states = weights, head, states
        self._gates = weights.project(head.gate, states) if head.gate else None
        self._candidates: dict[int, tuple[list[int], Floats]] = {}  # and their successor rows

    def after(self, slots: Sequence[int], tokens: Sequence[int]) -> tuple[Logits, Sequence[int]]:
        head, weights = self._head, self._weights
        if not head.predecessors:
            return self._uncorrected, slots
        contexts = weights.own.look_up(head.predecessors, tokens)
        contexts = contexts if self._gates is None else contexts * self._gates[slots]
        values = np.full((len(slots), weights.target.vocab_size), -np.inf, np.float32)
        for row, slot, context in zip(values, slots, contexts, strict=True):
            best, successors = self._best(slot)
            places = best if weights.tokens is None else weights.tokens[best]
            row[places] = self.values[slot, best] + successors @ context
        return NativeLogits(weights.processor, values), range(len(slots))

    def confidences(self, slots: Sequence[int], tokens: Sequence[int]) -> list[float]:
        head, inputs = self._head, self._states[slots]
        if not head.confidence:
            return []
        if head.predecessors and head.confidence.inputs > inputs.shape[1]:
            inputs = np.hstack([inputs, self._weights.own.look_up(head.predecessors, tokens)])
        return list(self._weights.project(head.confidence, inputs)[:, 0].tolist())

    @cached_property
    def _uncorrected(self) -> NativeLogits:
        return NativeLogits(self._weights.processor, self._weights.over_vocabulary(self.values))

    def _best(self, slot: int) -> tuple[list[int], Floats]:
        if slot not in self._candidates:
            assert self._head.successors
            best = self.rank([slot], [GREEDY], self._head.candidates)[0].tokens
            self._candidates[slot] = best, self._weights.own.look_up(self._head.successors, best)
        return self._candidates[slot]
