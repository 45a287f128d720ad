import enum
from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

LONGEST_SEQUENCE: int
BEFORE_NORM: int
SCORED_OUTPUT: int

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    compact = 3
    int8 = 4
    int4 = 5
    q4k = 8
    q5k = 9
    q6k = 10

class GgmlType:
    @property
    def name(self) -> str: ...
    @property
    def bits(self) -> float: ...

def ggml_types() -> list[GgmlType]: ...

class Codebook:
    def __init__(self, levels: Sequence[int], entries: Sequence[int]) -> None: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu2 = 3
    clamped_swiglu = 4

class Gate(enum.Enum):
    none = 0
    each_value = 1
    each_head = 2

class Filter:
    def __init__(self, temperature: float, top_k: int, top_p: float, min_p: float) -> None: ...

class Processor:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def threads(self) -> int: ...
    def bandwidth(self, size: int, repeats: int) -> float: ...
    def log_sum_exp(self, row: _Floats, /) -> float: ...
    def cutoff(self, row: _Floats, filter: Filter, /) -> float: ...
    def rank(
        self, rows: Sequence[_Floats], filters: Sequence[Filter], keys: Sequence[int], most: int
    ) -> list[tuple[list[int], list[float]]]: ...
    def set_prefetch(self, distance: int, streams: int, into_l1: bool) -> None: ...
    @property
    def is_tunable(self) -> bool: ...
    def peak(self) -> float: ...
    @property
    def compacts(self) -> bool: ...

class Matrix:
    @overload
    def __init__(
        self,
        processor: Processor,
        blocks: NDArray[np.uint8],
        type: GgmlType,
        scale: float,
        codebook: Codebook | None,
    ) -> None: ...
    @overload
    def __init__(
        self, processor: Processor, weights: NDArray[np.uint8], source: Format, format: Format
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def unpacks(self) -> bool: ...
    def unpack(self, processor: Processor, rows: Sequence[int]) -> _Floats: ...

class LowRank:
    def __init__(self, down: Matrix, up: Matrix) -> None: ...

class Linear:
    def __init__(self, matrix: Matrix, bias: Sequence[float], adapter: LowRank | None) -> None: ...

class Projection:
    def __init__(self, parts: Sequence[Linear]) -> None: ...
    def apply(self, processor: Processor, rows: _Floats) -> _Floats: ...

class Norm:
    def __init__(self, weights: Sequence[float], bias: Sequence[float], epsilon: float) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float) -> None: ...

class Mixer: ...

class Attention(Mixer):
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        cap: float,
        window: int,
        rope: Rope | None,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None,
        growth: float,
        growth_period: int,
        shared_layer: int | None,
        cache_format: Format,
        gate: Gate = ...,
        sinks: Sequence[float] = ...,
        causal: bool = True,
    ) -> None: ...

class DynamicConv:
    def __init__(self, terms: Projection, base: Sequence[float], taps: int) -> None: ...

class Block:
    def __init__(
        self,
        before: Norm | None,
        inputs: Projection,
        output: Projection,
        after: Norm | None,
        scale: float,
        convolution: DynamicConv | None = None,
    ) -> None: ...

class FeedForward:
    def __init__(self, block: Block, activation: Activation, side_offset: int | None) -> None: ...

class Convolution:
    def __init__(self, weights: Sequence[float], bias: Sequence[float], taps: int) -> None: ...

class DeltaSettings:
    def __init__(
        self,
        key_heads: int,
        key_dim: int,
        value_heads: int,
        decay_rates: Sequence[float],
        decay_biases: Sequence[float],
        norm: Norm,
        tiled: bool,
        order: Sequence[int],
    ) -> None: ...

class MambaSettings:
    def __init__(
        self,
        head_dim: int,
        key_dim: int,
        decay_rates: Sequence[float],
        time_biases: Sequence[float],
        skips: Sequence[float],
        norms: Sequence[Norm],
    ) -> None: ...

def mamba(convolution: Convolution, settings: MambaSettings, /) -> Mixer: ...
def short_conv(convolution: Convolution, /) -> Mixer: ...
def delta_net(convolution: Convolution, settings: DeltaSettings, /) -> Mixer: ...

class Expert:
    def __init__(self, inputs: Projection, output: Projection) -> None: ...

class Routing:
    def __init__(
        self,
        active: int,
        sigmoid: bool,
        normalize: bool,
        biases: Sequence[float],
        scales: Sequence[float],
        epsilon: float,
    ) -> None: ...

class Experts:
    def __init__(
        self, experts: Sequence[Expert], activation: Activation, routing: Routing
    ) -> None: ...

class Mixture:
    def __init__(
        self,
        before: Norm,
        router_norm: Norm | None,
        router: Projection,
        experts: Experts,
        routed_after: Norm | None,
        shared: FeedForward | None,
        after: Norm | None,
        scale: float,
        latent: Expert | None,
    ) -> None: ...

class Layer:
    def __init__(
        self,
        block: Block | None,
        mixer: Mixer | None,
        feed_forwards: Sequence[FeedForward | Mixture],
        scale: float,
    ) -> None: ...

class SideInput:
    def __init__(self, projection: Projection, norm: Norm) -> None: ...

class Output:
    def __init__(self, norm: Norm, projection: Projection, scale: float, cap: float) -> None: ...

class CacheBlock:
    @property
    def bytes(self) -> NDArray[np.uint8]: ...

class Cache:
    PAGE: int
    @property
    def block_bytes(self) -> list[int]: ...
    def pin(self, lengths: Sequence[int]) -> None: ...
    def blocks(self, length: int, held: int) -> list[tuple[int, int]]: ...
    def block(self, state: int, begin: int) -> CacheBlock: ...
    def restore(self, length: int, blocks: Sequence[CacheBlock]) -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def growth(self, length: int) -> int: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def reusable(self, length: int) -> int: ...
    def checkpoint(self) -> None: ...
    def truncate(self, length: int) -> None: ...
    def fork(self, length: int) -> Cache: ...
    def positions(self, parents: Sequence[int]) -> list[int]: ...

class Decoder:
    def __init__(
        self,
        processor: Processor,
        side: SideInput | None,
        layers: Sequence[Layer],
        output: Output,
        lender: Decoder | None = None,
    ) -> None: ...
    @property
    def cache_bytes(self) -> int: ...
    def new_cache(self) -> Cache: ...
    def write(self, cache: object, inputs: _Floats) -> None: ...
    def forward(
        self,
        steps: Sequence[tuple[object, Sequence[int], int]],
        hidden: _Floats,
        side: _Floats | None = None,
        taps: Sequence[int] = (),
        direct: _Floats | None = None,
        shortlist: NDArray[np.bool_] | None = None,
    ) -> tuple[_Floats, _Floats]: ...
