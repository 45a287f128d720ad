"""The codebooks of GGUF's types IQ1 to IQ3, from the `gguf` package's tables."""

from functools import cache

import numpy as np

from foretell.backends.native import _core

# For each type: the step in which its table's values are whole levels, and then what a level is
# worth where the scale is `2 * stored + 1`.
_STEPS = {
    "IQ1_S": (1 / 8, 1 / 8),
    "IQ1_M": (1 / 8, 1 / 8),
    "IQ2_XXS": (1, 1 / 8),
    "IQ2_XS": (1, 1 / 8),
    "IQ2_S": (1, 1 / 8),
    "IQ3_XXS": (2, 1 / 2),
    "IQ3_S": (1, 1),
}
_CODES = 8  # without a sign


@cache
def codebook_of(kind: str) -> tuple[_core.Codebook | None, float]:
    """With the scale of its levels."""
    if kind not in _STEPS:
        return None, 1
    import gguf

    step, scale = _STEPS[kind]
    quant = getattr(gguf.quants, kind)
    quant.init_grid()
    grid = quant.grid.reshape(quant.grid_shape)
    if kind.startswith("IQ1"):
        grid = np.concatenate([grid + quant.delta, grid - quant.delta])
    distinct, codes = np.unique(grid / step, return_inverse=True)
    levels = np.resize(distinct.astype(int), _CODES)
    code_bits = 4 if kind.startswith("IQ1") else 2  # as in codings.h, where an entry has 8 weights
    shifts = [8 * (k % 4) + code_bits * (k // 4) for k in range(grid.shape[1])]
    entries = (codes << shifts).sum(1)
    return _core.Codebook([*levels.tolist(), *(-levels).tolist()], entries.tolist()), scale
