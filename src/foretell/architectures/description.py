"""A decoder as data: what a family makes of a config, and what the engine runs.

A part's name is that of its module in transformers. Adapters use the same names, and a weight
source maps them to the tensors of its own file format.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from foretell.architectures.rope import Rope


@dataclass(frozen=True)
class Slice:
    """Where an expert's matrix lies, in a checkpoint that stacks a layer's experts."""

    stack: str  # the tensor, which is [expert, outputs, inputs]
    index: int
    count: int
    role: str  # "gate", "up" or "down"
    # How gates and ups share the rows of one tensor, if they do.
    pairing: Literal["halves", "alternating"] | None = None


@dataclass(frozen=True)
class Linear:
    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # transformers stores it as [inputs, outputs]
    precise: bool = False  # it stays as it is stored: a router's errors would choose other experts
    expert: Slice | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs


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

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width


@dataclass(frozen=True)
class Vector:
    """Any other small tensor."""

    name: str  # of the tensor, not of a module
    shape: tuple[int, ...]
    logarithmic: bool = False  # transformers stores log(-value)


Part = Linear | Norm | Table | Vector


class DynamicConv(NamedTuple):
    """Two convolutions along the rows of a pass, to whose kernels each row adds its own terms."""

    terms: Linear  # of a row's normalized input: [convolution, tap, group of channels]
    base: Vector  # [convolution, tap, channel]


@dataclass(frozen=True, kw_only=True)
class Block:
    """residual += scale * after(output(f(inputs(before(residual))))). A subclass says what f is."""

    before: Norm | None
    inputs: tuple[Linear, ...]  # their outputs lie side by side
    output: Linear
    after: Norm | None = None
    scale: float = 1.0
    dynamic_conv: DynamicConv | None = None  # of what `inputs` take, and of what `output` gives

    def parts(self) -> Iterator[Part]:
        yield from (*self.inputs, self.output, *(self.dynamic_conv or ()))
        yield from (value for value in vars(self).values() if isinstance(value, Norm | Vector))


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
    # The logits of gates on the heads' outputs follow each query, or are the last of `inputs`.
    gate: Literal["none", "each_value", "each_head"] = "none"
    sinks: Vector | None = None  # for each head, a score that has no value
    causal: bool = True  # or else a query sees the later rows of its pass too


@dataclass(frozen=True, kw_only=True)
class ShortConv(Block):
    """`inputs` give two gates and the values: second * convolution(first * values)."""

    convolution: Vector  # [channel, 1, tap]
    convolution_bias: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    """`inputs` give the queries, keys and values, then strengths and decays, and then gates."""

    convolution: Vector  # [channel, 1, tap]
    key_heads: int
    key_dim: int
    decay_rates: Vector  # for each value head, as are the biases
    decay_biases: Vector
    norm: Norm  # of a value head
    tiled: bool = False  # value heads take the key heads in turn, rather than in runs
    order: tuple[int, ...] = ()  # if `inputs` give another order: where each value lies


@dataclass(frozen=True, kw_only=True)
class Mamba(Block):
    """Mamba-2. `inputs` give the gates, the values (x), keys (B) and queries (C), and the times."""

    convolution: Vector  # [channel, 1, tap]
    convolution_bias: Vector | None
    groups: int  # of heads, each with one key and one query
    key_dim: int
    decay_rates: Vector  # for each head, as are the next two
    time_biases: Vector
    skips: Vector
    norm_weights: Vector  # of all the outputs; each group's are normalized by themselves
    norm_epsilon: float


Mixer = Attention | ShortConv | DeltaNet | Mamba


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    """It is gated if `inputs` give twice what `output` takes; the gate comes first."""

    activation: str
    side_offset: int | None = None  # or the side input, from this value on, is what it gates


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """x += scale * after(routed_after(experts(before(x))) + gate * shared(x))"""

    before: Norm
    router: Linear
    router_norm: Norm | None = None  # in place of `before`, for the router,
    router_scales: Vector | None = None  # with these as its weights
    experts: tuple[FeedForward, ...]  # with no norms
    latent_in: Linear | None = None  # if the experts are narrower: the way to them,
    latent_out: Linear | None = None  # and back
    active: int
    sigmoid: bool = False  # of each logit, rather than a softmax over them
    normalize: bool = True  # the chosen experts' weights to a sum of 1
    epsilon: float = 0.0  # added to the sum by which they are normalized
    biases: Vector | None = None  # added to the scores for choosing, and not to the weights
    expert_scales: Vector | None = None
    routed_scale: float = 1.0
    routed_after: Norm | None = None
    shared: FeedForward | None = None
    shared_gate: Linear | None = None  # to one logit
    after: Norm | None = None
    scale: float = 1.0

    def parts(self) -> Iterator[Part]:
        yield from (value for value in vars(self).values() if isinstance(value, Part))
        for block in (*self.experts, self.shared):
            yield from block.parts() if block else ()


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    feed_forward: FeedForward | Mixture | None
    side_gate: FeedForward | None = None  # a last block, which reads the side input
    scale: Vector | None = None  # of the whole residual, at the layer's end

    @property
    def feed_forwards(self) -> list[FeedForward | Mixture]:
        return [block for block in (self.feed_forward, self.side_gate) if block]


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
    interleaved: bool = False  # in its safetensors, the values that RoPE pairs lie side by side

    def parts(self, layers: Iterable[int] | None = None) -> list[Part]:
        """Each part that has weights, once: those of `layers`, and those outside any layer."""
        parts: list[Part | None] = [self.head, self.embeddings, self.positions, self.norm]
        if self.side:
            parts += [self.side.table, self.side.projection, self.side.norm]
        for layer in self.layers if layers is None else (self.layers[index] for index in layers):
            for block in (layer.mixer, *layer.feed_forwards):
                parts += block.parts() if block else ()
            parts.append(layer.scale)
        return list(dict.fromkeys(part for part in parts if part and part.name))

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of every linear module. Experts are not such modules."""
        linears = (part for part in self.parts() if isinstance(part, Linear) and not part.expert)
        return {part.name: part.shape for part in linears}

    @property
    def is_recurrent(self) -> bool:
        return any(layer.mixer and not isinstance(layer.mixer, Attention) for layer in self.layers)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]


@dataclass(frozen=True, kw_only=True)
class Head:
    """A trained draft head. From a token and the hidden state before it, it guesses the next token,
    and gives a hidden state of its own to go on from."""

    # Taps besides those of layers: the final norm's input, and its output for the scored rows.
    BEFORE_NORM, SCORED_OUTPUT = -1, -2

    body: Description
    taps: tuple[int, ...]  # the target's hidden states that it reads, as `forward` counts them
    width: int  # of the target's hidden states
    tap_norms: tuple[Norm, ...] = ()  # one for each tap, or one for all of them together
    fuse: Linear | None = None  # the taps into one state
    embedding_norm: Norm | None = None
    state_norm: Norm | None = None
    # [embedding, state] into the residual. Without it the first mixer reads that pair, and the
    # residual is the state, taken after `state_norm` if `normed_residual`.
    join: Linear | None = None
    normed_residual: bool = False
    normed_output: bool = True  # its own state is taken after its final norm
    widen: Linear | None = None  # its own state, to the target's width
    own_embeddings: bool = False  # rather than the target's
    own_output: bool = True  # rather than the target's output layer
    token_offsets: str | None = None  # a tensor: each output's token, less its index
    # Only the tokens of the best clusters may be guessed. `cluster_tokens` is a tensor.
    clusters: Linear | None = None
    cluster_tokens: str | None = None
    best_clusters: int = 0

    def parts(self) -> list[Part]:
        borrowed: list[Part] = [] if self.own_embeddings else [self.body.embeddings]
        borrowed += [] if self.own_output else [self.body.head]
        own = [value for value in vars(self).values() if isinstance(value, Linear | Norm)]
        return [*(p for p in self.body.parts() if p not in borrowed), *self.tap_norms, *own]


@dataclass(frozen=True, kw_only=True)
class BlockHead(Head):
    """A head that guesses several tokens in one pass, from the last token and copies of a mask.

    Every layer takes the keys and values of the earlier tokens from the target's fused states.
    """

    mask_token: int
    slots: int  # the guesses of a whole block
    first_slot: int  # the row that guesses the next token: the last token's own, or the first mask
    # A slot's best tokens gain successors[token] . (predecessors[the token before] * gate(state)).
    predecessors: Table | None = None
    successors: Table | None = None
    gate: Linear | None = None
    candidates: int = 0  # that many; no other token can be guessed then
    confidence: Linear | None = None  # [state, any predecessor] to the log odds of a hit

    def parts(self) -> list[Part]:
        return [*super().parts(), *filter(None, (self.predecessors, self.successors))]
