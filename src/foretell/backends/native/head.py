"""A trained draft head behind the Model protocol."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from foretell.architectures.description import Linear
from foretell.architectures.head_families import describe_head
from foretell.architectures.loading import open_source
from foretell.backends.machine import free_memory
from foretell.backends.native import _core
from foretell.backends.native.assembly import Assembly
from foretell.backends.native.formats import formats_for, stored_format
from foretell.backends.native.head_cache import NativeHeadCache
from foretell.backends.native.logits import NativeLogits
from foretell.backends.native.model import NativeModel, shortlist_of
from foretell.backends.native.weights import Weights
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.head import GgufHead
from foretell.checkpoints.heads import HeadCheckpoint
from foretell.core.errors import ForetellError, explained
from foretell.core.protocols import Logits, Step
from foretell.core.sampling import Floats, Ids


class NativeHead:
    device = "cpu"
    takes_trees = True
    is_recurrent, is_dense = False, True

    def __init__(
        self, checkpoint: Checkpoint | GgufCheckpoint, target: NativeModel, format: str | None
    ) -> None:
        """`checkpoint` is the head's own, or that of a target that holds one."""
        self._target = weights = target.weights
        with explained(f"cannot load {checkpoint.name} as a draft head"):
            self._head = head = describe_head(checkpoint, weights.description, weights.name)
            parts = head.parts()
            source = open_source(checkpoint, head.body, parts)
            format = format or stored_format(source, parts)
            formats = formats_for(head.body, parts, format, source.format_of)
            self._weights = Weights(
                checkpoint.name, head.body, source, parts, weights.processor, formats
            )
            self.vocab_size, self.taps = target.vocab_size, head.taps
            self._tokens = self._token_map(checkpoint)
        if not head.own_output:
            self._weights.matrices[head.body.head] = self._target.matrices[head.body.head]
        self._borrows = head.body.attentions[0].shared_layer is not None
        layers = range(len(head.body.layers))
        assembly = Assembly(self._weights, layers, {}, target.assembly if self._borrows else None)
        self._decoder = assembly.decoder
        linears = (head.fuse, head.join, head.widen, head.clusters)
        self._projections = {each: assembly.projection(each) for each in linears if each}
        self._state_bytes: dict[int, int] = {}  # by each cache's id
        self.weight_bytes = assembly.weight_bytes
        self.context = min(head.body.context, _core.LONGEST_SEQUENCE)

    @property
    def cache_bytes(self) -> int:
        return self._decoder.cache_bytes + sum(self._state_bytes.copy().values())

    def free_memory(self) -> int:
        return free_memory()

    def new_cache(self) -> NativeHeadCache:
        keys = None if self._borrows else self._decoder.new_cache()
        width = self._head.fuse.outputs if self._head.fuse else self._head.width
        return NativeHeadCache(keys, self._states, 4 * width, self._state_bytes)

    def forward(self, steps: Sequence[Step], taps: Sequence[int] = ()) -> list[NativeLogits]:
        """A node past the target's last state goes on from its parent's, which must have run."""
        head, caches = self._head, [s.cache for s in steps if isinstance(s.cache, NativeHeadCache)]
        pairs = list(zip(caches, steps, strict=True))
        states = np.array([row for cache, step in pairs for row in cache.inputs(step.tree.parents)])
        embedded = self._weights if head.own_embeddings else self._target
        tokens = [token for step in steps for token in step.tree.tokens]
        embeddings = embedded.look_up(embedded.description.embeddings, tokens)
        normed = self._weights.normalize(head.state_norm, states)
        both = np.hstack([self._weights.normalize(head.embedding_norm, embeddings), normed])
        if head.join:
            residual, direct = self._project(head.join, both), None
        else:
            residual, direct = normed if head.normed_residual else states, both

        # With nothing to score, a pass ends as soon as the keys and values are written.
        tap = head.SCORED_OUTPUT if head.normed_output else head.BEFORE_NORM
        wanted = [tap] if any(step.scored for step in steps) else []
        batch = [(cache.attended, step.tree.parents, step.scored) for cache, step in pairs]
        shortlist = shortlist_of(steps) if self._tokens is None else None  # or it has its own
        logits, tapped = self._decoder.forward(batch, residual, None, wanted, direct, shortlist)

        outputs = []
        scored_ends = accumulate(step.scored for step in steps)
        node_ends = accumulate(len(step.tree) for step in steps)
        for (cache, step), scored, nodes in zip(pairs, scored_ends, node_ends, strict=True):
            values, own = logits[scored - step.scored : scored], states[:0]
            if step.scored:
                own = tapped[0, nodes - step.scored : nodes]
                values, own = self._over_vocabulary(values, own), self._project(head.widen, own)
            cache.add_pending(step.tree.parents, own)
            outputs.append(NativeLogits(self._weights.processor, values))
        return outputs

    def _states(self, logits: Logits, nodes: Sequence[int]) -> Floats:
        head = self._head
        tapped = np.hstack([logits.hidden[tap][nodes] for tap in head.taps])
        if norms := head.tap_norms:
            tapped = np.hstack(
                [*map(self._weights.normalize, norms, np.hsplit(tapped, len(norms)))]
            )
        return self._project(head.fuse, tapped)

    def _over_vocabulary(self, logits: Floats, states: Floats) -> Floats:
        """A token that the head cannot guess gets minus infinity."""
        if self._tokens is None:
            return logits
        spread = np.full((len(logits), self.vocab_size), -np.inf, np.float32)
        if not self._head.clusters:
            spread[:, self._tokens] = logits
            return spread
        scores = self._project(self._head.clusters, states)
        best = np.argpartition(-scores, self._head.best_clusters - 1)[:, : self._head.best_clusters]
        tokens = self._tokens.reshape(scores.shape[1], -1)[best].reshape(len(logits), -1)
        np.put_along_axis(spread, tokens, np.take_along_axis(logits, tokens, 1), 1)
        return spread

    def _token_map(self, checkpoint: Checkpoint | GgufCheckpoint) -> Ids | None:
        head, outputs = self._head, self._head.body.head.outputs
        name = head.token_offsets or head.cluster_tokens
        if not name or not isinstance(checkpoint, HeadCheckpoint | GgufHead):
            return None
        tokens = checkpoint.token_ids(name, outputs, offsets=bool(head.token_offsets))
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise ForetellError(f"{name} of {checkpoint.name} points outside the vocabulary")
        return tokens

    def _project(self, part: Linear | None, rows: Floats) -> Floats:
        return self._projections[part].apply(self._weights.processor, rows) if part else rows
