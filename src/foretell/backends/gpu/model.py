"""The GPU behind the Model protocol."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from foretell.architectures.families import describe
from foretell.architectures.loading import open_source
from foretell.backends.gpu.assembly import SUMMARY_BYTES, Assembly
from foretell.backends.gpu.cache import GpuCache
from foretell.backends.gpu.device import Bound, Buffer, best_device
from foretell.backends.gpu.logits import BUCKET, GpuLogits, Row
from foretell.backends.gpu.plan import Plan
from foretell.backends.gpu.sizes import BUCKETS, MOST_ROWS, TILE
from foretell.backends.gpu.support import check_support
from foretell.backends.gpu.weights import Weights
from foretell.backends.layers import ALL_LAYERS, LayerChoice
from foretell.backends.machine import free_memory
from foretell.backends.native.model import Processor
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.names import report_unused
from foretell.core.errors import UnsupportedModelError, explained
from foretell.core.protocols import Step
from foretell.core.tree import Tree

# Mesa's software driver silently ends all of a shader's loops after 65,535 turns, of which
# attention takes up to 150 for each span.
_SOFTWARE_CONTEXT = 65_536


class GpuModel:
    backend = device = "gpu"
    takes_trees = True

    def __init__(self, weights: Weights, layers: Sequence[int], processor: Processor) -> None:
        """`processor` is for sampling."""
        self.weights, self.gpu, self._processor = weights, weights.device, processor
        description = weights.description
        with explained(f"cannot load {weights.name}"), self.gpu.in_use():
            self.assembly = assembly = Assembly(weights, layers)
            self._read_back = Buffer(self.gpu, assembly.summaries.size, "MAP_READ")
        self.vocab_size = description.head.outputs
        most = _SOFTWARE_CONTEXT if self.gpu.is_software else description.context
        self.context = min(description.context, most)
        self.weight_bytes = assembly.weight_bytes
        self.is_recurrent = bool(assembly.pools.states.layers)
        self.is_dense = not self.is_recurrent  # a sliding window keeps all its keys
        self._bound: list[Bound] = []
        self._growths = -1  # how many buffers had grown when those dispatches were bound

    @staticmethod
    def load(
        checkpoint: Checkpoint | GgufCheckpoint,
        processor: Processor,
        format: str | None = None,
        layers: LayerChoice = ALL_LAYERS,
        wanted_context: int | None = None,
    ) -> "GpuModel":
        """`format` is None to keep what is stored."""
        name, description = checkpoint.name, describe(checkpoint, wanted_context)
        check_support(name, description)
        kept, device = layers.among(len(description.layers)), best_device()
        slow = ", a software driver that is far slower than the CPU back end" * device.is_software
        level = logging.WARNING if slow else logging.INFO
        logging.getLogger("foretell").log(level, "%s runs on %s%s", name, device.name, slow)
        with explained(f"cannot load {name}"), device.in_use():
            source = open_source(checkpoint, description, description.parts(kept))
            report_unused(name, source.unused(description))
            weights = Weights(name, device, description, source, kept, format)
            model = GpuModel(weights, kept, processor)
            model.check_rows()
        return model

    def sharing_weights(self, layers: LayerChoice, adapter: object = None) -> "GpuModel":
        """A model over the same memory."""
        kept = layers.among(len(self.weights.description.layers))
        return GpuModel(self.weights, kept, self._processor)

    def check_rows(self) -> None:
        """A driver's compiler may treat the rows of a tile differently, so this compares two tokens
        in plain decoding with the same in every place of one."""
        tokens, cache, plain = (self.vocab_size // 3, self.vocab_size // 2), self.new_cache(), []
        for token in tokens:
            plain.append(self.forward([Step(cache, Tree.chain([token]), 1)])[0].values)
            cache.keep([0])
        tree = Tree((tokens[0], *[tokens[1]] * TILE), (-1, *[0] * TILE))
        together = self.forward([Step(self.new_cache(), tree, len(tree))])[0].values
        if together.tobytes() != np.vstack([plain[0], *[plain[1]] * TILE]).tobytes():
            raise UnsupportedModelError(
                f"{self.gpu.name} gives a token other logits in a tree than alone, so a draft "
                'would change the text; use device="cpu"'
            )

    @property
    def cache_bytes(self) -> int:
        return sum(pool.nbytes() for pool in self.assembly.pools.all)

    def free_memory(self) -> int:
        """WebGPU does not say how much a card has. Its refusal comes as a MemoryError."""
        pools, has_own = self.assembly.pools.all, self.gpu.has_own_memory
        room = sum(((p.most if has_own else p.capacity) - p.used()) * p.slot_bytes for p in pools)
        return room if has_own else room + free_memory()

    def new_cache(self) -> GpuCache:
        return GpuCache(self.assembly.pools)

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[GpuLogits]:
        with self.gpu.in_use():
            parts = _submissions(steps, self.assembly.most_scored)
            rows = iter([row for part in parts for row in self._run(part)])
        return [GpuLogits([*islice(rows, step.scored)]) for step in steps]

    def _run(self, steps: Sequence[Step]) -> list[Row]:
        """One submission, and one read-back."""
        assembly, size = self.assembly, self.vocab_size
        plan = Plan(steps, assembly.rotations)
        if plan.data.nbytes > assembly.plan.size:
            assembly.plan.grow(2 * plan.data.nbytes)
        if self._growths != self.gpu.growths:
            self._bound = [dispatch.bind() for dispatch in assembly.dispatches]
            self._growths = self.gpu.growths
        rows, scored = plan.counts["rows"], plan.counts["scored"]
        counts = plan.counts | {name: rows * each for name, each in assembly.pairs.items()}

        # A drafter may ask for a whole row after later passes. With no row, reading only waits.
        logits = Buffer(self.gpu, 4 * size * scored)
        summarized = max(SUMMARY_BYTES * scored, 16)
        copies = [(assembly.logits, logits, 4 * size * scored)] * bool(scored)
        copies.append((assembly.summaries, self._read_back, summarized))
        assembly.plan.write(plan.data)
        self.gpu.submit(self._bound, counts, copies)
        summaries = np.frombuffer(self._read_back.read(0, summarized), BUCKET, scored * BUCKETS)
        plan.finish()
        return [
            Row(self._processor, size, buckets, partial(logits.read, 4 * size * index, 4 * size))
            for index, buckets in enumerate(summaries.reshape(scored, BUCKETS))
        ]


def _submissions(steps: Sequence[Step], most_scored: int) -> Iterator[list[Step]]:
    """The steps, cut where the activations or the logits would overflow their buffers. That also
    keeps each submission short of a desktop's watchdog."""
    batch: list[Step] = []
    rows, scored = MOST_ROWS, most_scored  # there is room for so many more
    for step in steps:
        begin, unscored = 0, len(step.tree) - step.scored
        while begin < len(step.tree):
            end = min(len(step.tree), begin + rows, max(begin, unscored) + scored)
            own = max(0, end - max(begin, unscored))
            tree = Tree(step.tree.tokens[begin:end], step.tree.parents[begin:end])
            batch.append(Step(step.cache, tree, own))
            begin, rows, scored = end, rows - len(tree), scored - own
            if not rows or not scored:
                yield batch
                batch, rows, scored = [], MOST_ROWS, most_scored
    if batch:
        yield batch
