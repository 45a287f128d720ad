import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    compact = 5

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
        self, row: _Floats, filter: Filter, key: int, most: int, /
    ) -> tuple[list[int], list[float]]: ...

class Matrix:
    def __init__(
        self,
        processor: Processor,
        parts: Sequence[NDArray[np.uint8]],
        source: Format,
        format: Format,
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...

class LowRank:
    def __init__(self, down: Matrix, up: Matrix, offset: int) -> None: ...

class Linear:
    def __init__(
        self, matrix: Matrix, bias: Sequence[float], adapters: Sequence[LowRank]
    ) -> None: ...

class Layer:
    def __init__(
        self,
        attention_norm: Sequence[float],
        qkv: Linear,
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        window: int,
        output: Linear,
        mlp_norm: Sequence[float],
        gate_up: Linear,
        down: Linear,
    ) -> None: ...

class Shape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        epsilon: float,
        frequencies: Sequence[float],
        rotation_scale: float,
        wide_cache: bool,
    ) -> None: ...

class Cache:
    @property
    def length(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def keep(self, path: Sequence[int]) -> None: ...
    def truncate(self, length: int) -> None: ...
    def fork(self, length: int) -> Cache: ...

class Transformer:
    def __init__(
        self,
        processor: Processor,
        shape: Shape,
        layers: Sequence[Layer],
        norm: Sequence[float],
        head: Linear,
    ) -> None: ...
    def new_cache(self) -> Cache: ...
    def forward(
        self, steps: Sequence[tuple[object, Sequence[int], int]], embeddings: _Floats
    ) -> _Floats: ...
