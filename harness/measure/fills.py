"""The values that op rows read, the same for ggml and for PyTorch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ORDERED = ("ascending", "descending")
KINDS = ("normal", "signs", "constant", "ties", "masked", *ORDERED)

# Far more values than a vocabulary has, so that a row of logits holds none twice.
_SHAPE = (512, 4096)
_DISTINCT_TIES = 4
_UNMASKED_SHARE = 0.01


def pattern(fill: str, row_length: int) -> NDArray[Any]:
    """Rows of values that are repeated until a tensor is full. Only the ORDERED kinds depend on `row_length`."""
    if fill in ORDERED:
        row = np.linspace(-4, 4, row_length, dtype=np.float32)[:: 1 if fill == "ascending" else -1]
        return np.tile(row, (max(1, _SHAPE[0] * _SHAPE[1] // row_length), 1))
    random = np.random.default_rng(0)
    if fill == "constant":
        return np.ones(_SHAPE, np.float32)
    if fill == "ties":
        return random.integers(_DISTINCT_TIES, size=_SHAPE).astype(np.float32)
    values = random.standard_normal(_SHAPE, np.float32)
    if fill == "masked":
        values[random.random(_SHAPE, np.float32) >= _UNMASKED_SHARE] = -np.inf
    return np.copysign(np.float32(1), values) if fill == "signs" else values
