"""A digest of all that decides the bits in a model's caches, apart from the tokens."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np

from foretell.backends.native import _core
from foretell.backends.native.weights import Weights


def identity(weights: Weights, made_from: object) -> str:
    """`made_from` names the files and the layers."""
    held = (weights.description, weights.formats, weights.cache_format)
    parts = (code_digest(), np.__version__, weights.processor.instruction_set, held, made_from)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def code_digest() -> str:
    """In place of a version number, which someone would have to remember to raise."""
    digest = hashlib.sha256(Path(_core.__file__).read_bytes())
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
