"""The format in which each matrix is held."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from foretell.architectures.description import Description, Linear, Mixture, Part, Table
from foretell.architectures.source import WeightSource
from foretell.backends.native import _core

log = logging.getLogger("foretell")

STORED = "stored"  # each matrix as its file has it
FLOATS = ("f32", "f16", "bf16")
GGML_TYPES = {each.name: each for each in _core.ggml_types()}  # that run on their own numbers
_WIDER = "int8"  # for a stored type that has no kernel
_BITS = {
    "f32": 32,
    "f16": 16,
    "bf16": 16,
    "int8": 8.5,
    "int4": 4.5,
    "q4k": 4.625,
    "q5k": 5.625,
    "q6k": 6.5625,
} | {name: each.bits for name, each in GGML_TYPES.items()}

Formats = Mapping[Linear | Table, str]


def stored_format(source: WeightSource, parts: Sequence[Part]) -> str:
    """A format that holds every matrix exactly."""
    formats = {
        source.format_of(part) for part in parts if isinstance(part, Linear) and not part.precise
    }
    if not formats.issubset(FLOATS):
        return STORED
    return formats.pop() if len(formats) == 1 else "f32"


def formats_for(
    description: Description,
    parts: Sequence[Part],
    format: str,
    stored: Callable[[Linear | Table], str],
) -> Formats:
    """Embeddings stay as they are stored, except in q4."""
    mix, formats = _q4_mix(description) if format == "q4" else {}, {}
    embeddings = (description.embeddings, description.side and description.side.table)
    for part in parts:
        if isinstance(part, Linear | Table):
            is_kept = part.precise if isinstance(part, Linear) else part not in embeddings
            if format == "q4" and not is_kept:
                formats[part] = mix.get(part, "q4k")
            elif format == STORED or is_kept or isinstance(part, Table):
                formats[part] = stored(part) if stored(part) in _BITS else _WIDER
            else:
                formats[part] = format
    return formats


def _q4_mix(description: Description) -> Formats:
    """The matrices that get more than four bits: those whose errors reach the output most directly.

    Keys and values that several heads share are small, which leaves bits for the output too.
    """
    mix: dict[Linear | Table, str] = {description.head: "q6k"}
    for block in (layer.feed_forward for layer in description.layers):
        blocks = (*block.experts, block.shared) if isinstance(block, Mixture) else (block,)
        mix |= {each.output: "q5k" for each in blocks if each}
    for mixer in description.attentions:
        match mixer.inputs:
            case (queries, keys, values) if 2 * values.outputs <= queries.outputs:
                mix |= {keys: "q5k", values: "q6k", mixer.output: "q5k"}
            case (_, _, values):
                mix[values] = "q5k"
    return mix


def memory_needed(formats: Formats, shared: Table | None = None) -> int:
    """Bytes, at most. A `shared` table is read from the output layer."""
    bits = sum(
        math.prod(part.shape) * _BITS[each] for part, each in formats.items() if part != shared
    )
    return int(bits) // 8


def report_widened(name: str, source: WeightSource, formats: Formats) -> None:
    stored = {part: source.format_of(part) for part in formats}
    if widened := {part: each for part, each in formats.items() if stored[part] not in _BITS}:
        types = " and ".join(sorted({stored[part] for part in widened}))
        log.warning(
            "%s has %s tensors, which run as %s: they take %.2f GB, and are no faster than Q8_0",
            *(name, types, _WIDER, memory_needed(widened) / 1e9),
        )
