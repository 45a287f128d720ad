"""A trained draft head behind the Model protocol."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from foretell.backends.machine import free_memory
from foretell.backends.native import _core
from foretell.backends.native.head_cache import NativeHeadCache
from foretell.backends.native.head_weights import HeadWeights
from foretell.backends.native.logits import NativeLogits
from foretell.core.protocols import Logits, Step
from foretell.core.sampling import Floats


class NativeHead:
    device = "cpu"
    takes_trees = True
    is_recurrent, is_dense = False, True

    def __init__(self, weights: HeadWeights) -> None:
        self._weights, self._head, self._decoder = weights, weights.head, weights.assembly.decoder
        self._state_bytes: dict[int, int] = {}  # by each cache's id
        self.vocab_size, self.taps = weights.target.vocab_size, weights.head.taps
        self.weight_bytes = weights.assembly.weight_bytes
        self.context = min(weights.head.body.context, _core.LONGEST_SEQUENCE)

    @property
    def cache_bytes(self) -> int:
        return self._decoder.cache_bytes + sum(self._state_bytes.copy().values())

    def free_memory(self) -> int:
        return free_memory()

    def new_cache(self) -> NativeHeadCache:
        keys = None if self._weights.borrows_keys else self._decoder.new_cache()
        width = self._head.fuse.outputs if self._head.fuse else self._head.width
        return NativeHeadCache(keys, self._states, 4 * width, self._state_bytes)

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[NativeLogits]:
        """A node past the target's last state goes on from its parent's, which must have run."""
        head, caches = self._head, [s.cache for s in steps if isinstance(s.cache, NativeHeadCache)]
        pairs = list(zip(caches, steps, strict=True))
        states = np.array([row for cache, step in pairs for row in cache.inputs(step.tree.parents)])
        embeddings = self._weights.embed([token for step in steps for token in step.tree.tokens])
        normed = self._weights.own.normalize(head.state_norm, states)
        both = np.hstack([self._weights.own.normalize(head.embedding_norm, embeddings), normed])
        if head.join:
            residual, direct = self._weights.project(head.join, both), None
        else:
            residual, direct = normed if head.normed_residual else states, both

        # With nothing to score, a pass ends as soon as the keys and values are written.
        tap = head.SCORED_OUTPUT if head.normed_output else head.BEFORE_NORM
        wanted = [tap] if any(step.scored for step in steps) else []
        batch = [(cache.attended, step.tree.parents, step.scored) for cache, step in pairs]
        shortlist = self._weights.shortlist(steps)
        logits, tapped = self._decoder.forward(batch, residual, None, wanted, direct, shortlist)

        outputs = []
        scored_ends = accumulate(step.scored for step in steps)
        node_ends = accumulate(len(step.tree) for step in steps)
        for (cache, step), scored, nodes in zip(pairs, scored_ends, node_ends, strict=True):
            values, own = logits[scored - step.scored : scored], states[:0]
            if step.scored:
                own = tapped[0, nodes - step.scored : nodes]
                values = self._over_vocabulary(values, own)
                own = self._weights.project(head.widen, own)
            cache.add_pending(step.tree.parents, own)
            outputs.append(NativeLogits(self._weights.processor, values))
        return outputs

    def _states(self, logits: Logits, nodes: Sequence[int]) -> Floats:
        head = self._head
        tapped = np.hstack([logits.hidden[tap][nodes] for tap in head.taps])
        if norms := head.tap_norms:
            each_tap = np.hsplit(tapped, len(norms))
            tapped = np.hstack([*map(self._weights.own.normalize, norms, each_tap)])
        return self._weights.project(head.fuse, tapped)

    def _over_vocabulary(self, logits: Floats, states: Floats) -> Floats:
        """With clusters, only the tokens of the best ones can be guessed."""
        head, weights = self._head, self._weights
        if not head.clusters or weights.tokens is None:
            return weights.over_vocabulary(logits)
        scores = weights.project(head.clusters, states)
        best = np.argpartition(-scores, head.best_clusters - 1)[:, : head.best_clusters]
        tokens = weights.tokens.reshape(scores.shape[1], -1)[best].reshape(len(logits), -1)
        spread = np.full((len(logits), self.vocab_size), -np.inf, np.float32)
        np.put_along_axis(spread, tokens, np.take_along_axis(logits, tokens, 1), 1)
        return spread
