"""A trained head's weights, beside those that it borrows from its target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from foretell.architectures.description import BlockHead, Head, Linear
from foretell.architectures.head_families import describe_head
from foretell.architectures.loading import open_source
from foretell.architectures.source import WeightSource
from foretell.backends.native.assembly import Assembly
from foretell.backends.native.formats import formats_for, stored_format
from foretell.backends.native.model import NativeModel, shortlist_of
from foretell.backends.native.weights import Weights
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.head import GgufHead
from foretell.checkpoints.heads import HeadCheckpoint
from foretell.checkpoints.names import report_unused
from foretell.core.errors import ForetellError, explained
from foretell.core.protocols import Step
from foretell.core.sampling import Floats, Ids


class HeadWeights:
    def __init__(
        self,
        name: str,
        head: Head,
        source: WeightSource,
        target: NativeModel,
        format: str | None,
        tokens: Ids | None = None,
    ) -> None:
        """`tokens` are those of its outputs, if these are not the target's in order."""
        self.head, self.target, self.tokens = head, target, tokens
        self.processor, parts = target.weights.processor, head.parts()
        format = format or stored_format(source, parts)
        formats = formats_for(head.body, parts, format, source.format_of)
        self.own = Weights(name, head.body, source, parts, self.processor, formats)
        if not head.own_output:
            self.own.matrices[head.body.head] = target.weights.matrices[head.body.head]
        self.borrows_keys = head.body.attentions[0].shared_layer is not None
        lender = target.assembly if self.borrows_keys else None
        self.assembly = Assembly(self.own, range(len(head.body.layers)), {}, lender)
        linears = (each for each in vars(head).values() if isinstance(each, Linear))
        self._projections = {each: self.assembly.projection(each) for each in linears}

    @staticmethod
    def load(
        checkpoint: Checkpoint | GgufCheckpoint, target: NativeModel, format: str | None
    ) -> "HeadWeights":
        """`checkpoint` is the head's own, or that of a target that holds one."""
        with explained(f"cannot load {checkpoint.name} as a draft head"):
            head = describe_head(checkpoint, target.weights.description, target.weights.name)
            source = open_source(checkpoint, head.body, head.parts())
            if isinstance(head, BlockHead):  # of which there are variants that no config names
                report_unused(checkpoint.name, source.unused(head.body, *head.parts()))
            tokens = _token_map(checkpoint, head, target.vocab_size)
            return HeadWeights(checkpoint.name, head, source, target, format, tokens)

    def embed(self, tokens: Sequence[int]) -> Floats:
        weights = self.own if self.head.own_embeddings else self.target.weights
        table = weights.description.embeddings
        if isinstance(self.head, BlockHead):
            table = replace(table, scale=self.head.body.embeddings.scale)
        return weights.look_up(table, tokens)

    def project(self, part: Linear | None, rows: Floats) -> Floats:
        return self._projections[part].apply(self.processor, rows) if part else rows

    def shortlist(self, steps: Sequence[Step]) -> NDArray[np.bool_] | None:
        """A head with tokens of its own scores them all."""
        return shortlist_of(steps) if self.tokens is None else None

    def over_vocabulary(self, logits: Floats) -> Floats:
        """A token that the head cannot guess gets minus infinity."""
        if self.tokens is None:
            return logits
        spread = np.full((len(logits), self.target.vocab_size), -np.inf, np.float32)
        spread[:, self.tokens] = logits
        return spread


def _token_map(checkpoint: Checkpoint | GgufCheckpoint, head: Head, vocab_size: int) -> Ids | None:
    name = head.token_offsets or head.cluster_tokens
    if not name or not isinstance(checkpoint, HeadCheckpoint | GgufHead):
        return None
    tokens = checkpoint.token_ids(name, head.body.head.outputs, offsets=bool(head.token_offsets))
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise ForetellError(f"{name} of {checkpoint.name} points outside the vocabulary")
    return tokens
