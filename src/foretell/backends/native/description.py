"""A decoder as data: what a family makes of a config, and what the engine runs.

A part's name is that of its module in transformers. Adapters use the same names, and a weight
source maps them to the tensors of its own file format.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from foretell.backends.native.rope import Rope


@dataclass(frozen=True)
class Linear:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # transformers stores it as [inputs, outputs]


@dataclass(frozen=True)
class Norm:
    name: str | None  # None has no weights
    size: int  # a wider row is normalized in runs of this size
    epsilon: float
    centered: bool = False  # LayerNorm, with a bias, rather than RMSNorm
    offset: float = 0.0  # transformers adds it to the stored weights
    gain: float = 1.0  # multiplies the result


@dataclass(frozen=True)
class Table:
    """An embedding."""

    name: str
    rows: int
    width: int
    scale: float = 1.0


@dataclass(frozen=True)
class Scalar:
    name: str


Part = Linear | Norm | Table | Scalar


@dataclass(frozen=True, kw_only=True)
class Block:
    """residual += scale * after(output(f(inputs(before(residual))))). A subclass says what f is."""

    before: Norm | None
    inputs: tuple[Linear, ...]  # their outputs lie side by side
    output: Linear
    after: Norm | None = None
    scale: float = 1.0

    def parts(self) -> Iterator[Part]:
        yield from (*self.inputs, self.output)
        yield from (value for value in vars(self).values() if isinstance(value, Norm))


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """`inputs` give the queries, the keys and the values, in that order."""

    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    score_cap: float = 0.0  # a soft cap; 0 is none
    window: int = 0  # positions that a query sees; 0 is all
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    # Queries are multiplied by 1 + growth * ln(1 + floor(position / growth_period)).
    growth: float = 0.0
    growth_period: int = 1
    shared_layer: int | None = None  # it reads that layer's keys and values, and has none itself


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    """It is gated if `inputs` give twice what `output` takes; the gate comes first."""

    activation: str
    side_offset: int | None = None  # or the side input, from this value on, is what it gates


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    feed_forward: FeedForward
    side_gate: FeedForward | None = None  # a last block, which reads the side input
    scale: Scalar | None = None  # of the whole residual, at the layer's end

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [self.feed_forward, self.side_gate] if self.side_gate else [self.feed_forward]


@dataclass(frozen=True)
class SideInput:
    """A second input, of which layers read their own parts: norm(projection(embedding)) + table."""

    table: Table
    projection: Linear
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class Description:
    embeddings: Table
    positions: Table | None = None  # learned, and added to the embeddings
    side: SideInput | None = None
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    tied: bool  # the head and the embeddings are one matrix, unless a checkpoint stores both
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # a soft cap; 0 is none
    context: int
    unused: frozenset[str] = frozenset()  # modules that checkpoints hold, and the model never runs

    def parts(self, layers: Iterable[int] | None = None) -> list[Part]:
        """Each part that has weights, once: those of `layers`, and those outside any layer."""
        parts: list[Part | None] = [self.head, self.embeddings, self.positions, self.norm]
        if self.side:
            parts += [self.side.table, self.side.projection, self.side.norm]
        for layer in self.layers if layers is None else (self.layers[index] for index in layers):
            for block in (layer.mixer, *layer.feed_forwards):
                parts += block.parts()
            parts.append(layer.scale)
        return list(dict.fromkeys(part for part in parts if part and part.name))

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of every linear module."""
        return {p.name: (p.outputs, p.inputs) for p in self.parts() if isinstance(p, Linear)}
