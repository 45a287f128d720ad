"""The files in shaders/, made into WGSL.

They are Jinja templates whose statements are lines that begin with #. A template unrolls the loops
whose values must stay in registers, which WGSL has no way to ask for. Buffers are bound by name.
"""

import re
import struct
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from foretell.backends.gpu import sizes
from foretell.backends.gpu.layouts import padded

_FLOAT_SETTINGS = ("scale", "cap", "growth")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("shaders")),
    line_statement_prefix="#",
    keep_trailing_newline=True,
)
_TEMPLATES.globals |= {name: value for name, value in vars(sizes).items() if name.isupper()}


def source(name: str, variant: Mapping[str, Any], settings: Iterable[str]) -> str:
    """It follows common.wgsl, which declares the settings."""
    types = {key: "f32" if key in _FLOAT_SETTINGS else "u32" for key in settings}
    files = (_TEMPLATES.get_template(f"{each}.wgsl") for each in ("common", name))
    text, numbers = "".join(each.render(variant, settings=types) for each in files), count()
    return re.sub("var<storage", lambda at: f"@group(0) @binding({next(numbers)}) {at[0]}", text)


def packed(settings: Mapping[str, Any]) -> bytes:
    """None is 0. An array goes among the `vectors`, and its field says where."""
    fields, vectors = b"", bytes(16)
    for key, value in settings.items():
        if isinstance(value, np.ndarray):
            data = padded(value.astype(np.float32).ravel(), 4).tobytes()
            value, vectors = len(vectors) // 16, vectors + data
        fields += struct.pack("<f" if key in _FLOAT_SETTINGS else "<I", value or 0)
    return fields + bytes(-len(fields) % 16) + vectors
