"""Matrices of random valid bytes in each weight format, so that every code and every scale of a sub-block occurs."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.models import writer
from harness.source import gguf_py


@dataclass(frozen=True)
class Format:
    """Where a block has its scale. An F16 minimum follows it, if a `minimum` of so many scales centres the weights.

    Upstream's kernels round the activations in blocks of up to `span`, and with `sums` round a block's sum to F16.
    """

    scale_at: int = 0
    minimum: float = 0.0
    span: int = 32
    sums: bool = False


FORMATS = {
    "Q4_K": Format(0, 7.5, 256, True),
    "Q5_K": Format(0, 15.5, 256, True),
    "Q6_K": Format(208, 0, 256),
    "Q3_K": Format(108, 0, 256),
    "Q2_K": Format(80, 1.5, 256, True),
    "Q8_0": Format(),
    "Q4_0": Format(sums=True),
    "Q4_1": Format(minimum=-7.5, sums=True),
    "Q5_0": Format(sums=True),
    "Q5_1": Format(minimum=-15.5, sums=True),
    "IQ4_XS": Format(span=256),
    "IQ4_NL": Format(),
    "MXFP4": Format(),
    "Q2_0": Format(),
    "Q1_0": Format(),
}

_E8M0_BIAS = 127


@dataclass(frozen=True)
class Matrix:
    """Quantized weights: their type, their bytes and their values."""

    type: str
    data: NDArray[np.uint8]
    values: NDArray[Any]


@lru_cache(maxsize=16)
def matrix(type_name: str, rows: int, width: int, seed: int = 0, rms: float | None = None) -> Matrix:
    """By default the weights have the size that keeps the size of an input."""
    rng = np.random.default_rng([rows, width, seed])
    scale = (rms or 1 / np.sqrt(width)) / _rms_at_scale_one(type_name)
    data = _blocks(type_name, rows * width // writer.block_size(type_name), scale, rng)
    return Matrix(type_name, data, writer.decode(data.reshape(rows, -1), type_name).astype(np.float64))


@cache
def _rms_at_scale_one(type_name: str) -> float:
    values = writer.decode(_blocks(type_name, 64, 1.0, np.random.default_rng(0)), type_name)
    return float(np.sqrt(np.mean(values**2)))


def _blocks(type_name: str, count: int, scale: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    gguf, layout = gguf_py.load(), FORMATS[type_name]
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
    data = rng.integers(256, size=(count, size), dtype=np.uint8)
    scales = scale * rng.uniform(0.5, 1.5, (count, 1))
    if type_name == "MXFP4":
        data[:, :1] = np.round(np.log2(scales)) + _E8M0_BIAS
        return data
    if layout.minimum:
        fields = np.hstack([scales, scales * layout.minimum * rng.uniform(0.75, 1.25, scales.shape)])
    else:
        fields = scales * rng.choice([-1, 1], scales.shape)
    stored = fields.astype(np.float16).view(np.uint8)
    data[:, layout.scale_at : layout.scale_at + stored.shape[1]] = stored
    return data
