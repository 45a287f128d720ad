"""Random weights in the shapes of published models, for timings that need no download."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.worker import binary_tree
from foretell.architectures.description import Description, Linear, Norm, Table, Vector
from foretell.architectures.families import FAMILIES
from foretell.architectures.parts import Parts
from foretell.backends.native.formats import STORED, formats_for
from foretell.backends.native.model import NativeModel, new_processor
from foretell.backends.native.prefetch import tune
from foretell.backends.native.weights import Weights
from foretell.checkpoints import reference
from foretell.checkpoints.config import ModelConfig
from foretell.checkpoints.gguf.file import Blocks
from foretell.core.protocols import Cache, Model, Step
from foretell.core.tree import Tree


def _usual(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    names += ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {"model_type": model_type, **dict(zip(names, sizes, strict=True)), **others}


CONFIGS = {
    "Llama-3.1-8B": _usual("llama", 128_256, 4096, 14_336, 32, 32, 8, 128),
    "SmolLM2-1.7B": _usual("llama", 49_152, 2048, 8192, 24, 32, 32, 64),
    "A small one of 24 layers": _usual("llama", 8192, 256, 512, 24, 4, 2, 64),
    "Qwen3.5-4B": _usual(
        *("qwen3_5_text", 248_320, 2560, 9216, 32, 16, 4, 256),
        linear_num_key_heads=16,
        linear_num_value_heads=32,
    ),
    "Qwen3.5-4B-DFlash": _usual(
        *("qwen3", 248_320, 2560, 9216, 6, 32, 8, 128),
        layer_types=[*["sliding_attention"] * 5, "full_attention"],
        use_sliding_window=True,
        sliding_window=4096,
        dflash_config={
            "block_size": 16,
            "mask_token_id": 248_070,
            "target_layer_ids": list(range(1, 32, 4)),
        },
    ),
}


def config_of(name: str) -> ModelConfig:
    return ModelConfig(reference.config_fields(reference.read_config(name, CONFIGS[name])))


def describe(name: str) -> Description:
    config = config_of(name)
    return FAMILIES[config.model_type].decoders[config.model_type](Parts(config))


class RandomSource:
    """A WeightSource in Q4_K, whose weights keep the activations at their usual size."""

    tied = False

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def format_of(self, part: Linear | Table) -> str:
        return "Q4_K"

    def matrix(self, part: Linear | Table) -> Blocks:
        rows, inputs = part.shape
        blocks = self._random.integers(0, 2**63, (rows * inputs // 256, 18)).view(np.uint8)
        scale = 1 / (250 * math.sqrt(inputs))  # a level times its group's scale is about 250
        blocks[:, :4] = np.float16([scale, 7.5 * scale]).view(np.uint8)
        return Blocks("Q4_K", blocks.reshape(rows, -1))

    def weights(self, part: Norm | Vector) -> np.ndarray:
        if isinstance(part, Norm):
            return np.ones(part.size, np.float32)
        return np.full(part.shape, -0.5 if part.logarithmic else 0.25, np.float32)


def native_model(name: str, threads: int) -> NativeModel:
    description, source, processor = describe(name), RandomSource(), new_processor(threads)
    parts = description.parts()
    formats = formats_for(description, parts, STORED, source.format_of)
    weights = Weights(name, description, source, parts, processor, formats)
    tune(processor, weights.matrices)
    return NativeModel(weights, range(len(description.layers)), {}, None)


def tokens(count: int, start: int = 0) -> list[int]:
    return [7 * (start + at) % 8000 for at in range(count)]


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_seconds(action: Callable[[], object], repeats: int = 15) -> float:
    """After one run that warms up. The action must wait for the device."""
    action()
    return statistics.median(seconds_of(action) for _ in range(repeats))


def prompted(model: Model, length: int = 128) -> Cache:
    cache = model.new_cache()
    model.forward([Step(cache, Tree.chain(tokens(length)), 0)])
    cache.keep(range(length))
    return cache


def run_tree(model: Model, cache: Cache, rows: int, taps: tuple[int, ...] = ()) -> Any:
    """Its nodes are dropped again."""
    (logits,) = model.forward([Step(cache, binary_tree(tokens(rows, 500)), rows)], taps)
    cache.keep([])
    return logits
