"""Random tensors at the speed of a disk. Each depends only on its name, shape, type and scale.

Weights have zero mean, and Q2_0 codes are ternary. A matrix is a random sequence of pieces from a pool. The K-quants
and IQ types have random codes and sub-block scales, and the other types are quantized from normal values.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.models.writer import CHUNK_ELEMENTS, Tensor, block_size, decode, encode

# A matrix is a random sequence of pieces out of a pool that is encoded once.
_PIECE_WEIGHTS = 256
_POOL_PIECES = 4096
_LEVELS = {"Q1_0": (-1.0, 1.0), "Q2_0": (-1.0, 0.0, 1.0)}

# `gguf` decodes these types but cannot encode them. Any bytes are a valid block, given its F16 scale. Here is that
# scale's offset and, where a second F16 after it scales a minimum, the mean code.
_SCALES = {
    "Q2_K": (80, 1.5),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ3_S": (0, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
}


def generator(name: str) -> np.random.Generator:
    """The random numbers of the tensor with this name."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def _pool_of_random_codes(type_name: str, std: float) -> NDArray[Any]:
    rng = generator(type_name)
    offset, mean_code = _SCALES[type_name]
    count = _POOL_PIECES * _PIECE_WEIGHTS // block_size(type_name)
    blocks = rng.integers(256, size=(count, Tensor("", (block_size(type_name),), type_name, ()).nbytes), dtype=np.uint8)
    spread = rng.uniform(0.7, 1.3, count) * (1 if mean_code else rng.choice((-1, 1), count))

    def set_scales(scale: float) -> None:
        fields = (spread * scale).astype(np.float16)[:, None] * np.array([1, mean_code] if mean_code else [1])
        blocks[:, offset : offset + 2 * fields.shape[1]] = fields.astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(std / decode(blocks[: count // 8], type_name).std())
    return blocks.reshape(_POOL_PIECES, -1)


@lru_cache(maxsize=64)
def _pool(type_name: str, std: float) -> NDArray[Any]:
    if type_name in _SCALES:
        return _pool_of_random_codes(type_name, std)
    rng = generator(type_name)
    size = (_POOL_PIECES // 2, _PIECE_WEIGHTS)
    if type_name in _LEVELS:
        codes = rng.choice(_LEVELS[type_name], size).reshape(-1, block_size(type_name))
        values = (codes * rng.uniform(0.7, 1.3, (len(codes), 1))).reshape(size)
    else:
        values = rng.standard_normal(size)
    values *= std / values.std()
    return encode(np.concatenate([values, -values]), type_name).view(np.uint8)


def matrix(name: str, rows: int, columns: int, type_name: str, std: float) -> Tensor:
    """A matrix whose weights have zero mean and this standard deviation. Q2_0 codes are ternary."""

    def chunks() -> Iterator[NDArray[Any]]:
        pool, rng = _pool(type_name, std), generator(name)
        for start in range(0, rows * columns, CHUNK_ELEMENTS):
            weights = min(CHUNK_ELEMENTS, rows * columns - start)
            pieces = pool.take(rng.integers(_POOL_PIECES, size=math.ceil(weights / _PIECE_WEIGHTS)), axis=0)
            yield pieces.ravel()[: weights * pool.shape[1] // _PIECE_WEIGHTS]

    return Tensor(name, (rows, columns), type_name, chunks())


def with_zero_rows(tensor: Tensor, count: int) -> Tensor:
    """The same with zeros in the first rows of each of its matrices. Zero bytes are zeros in every type."""
    period = tensor.nbytes // math.prod(tensor.shape[:-2])
    length = period // tensor.shape[-2] * count

    def chunks() -> Iterator[NDArray[Any]]:
        offset = 0
        for chunk in tensor.chunks:
            for start in range(-(offset % period), len(chunk), period):
                chunk[max(start, 0) : max(start + length, 0)] = 0
            offset += len(chunk)
            yield chunk

    return replace(tensor, chunks=chunks())


def exact(name: str, values: NDArray[Any]) -> Tensor:
    """An F32 tensor of the given values."""
    return Tensor(name, values.shape, "F32", [encode(values, "F32")])


def uniform(name: str, size: int, low: float, high: float) -> Tensor:
    """An F32 vector of values between `low` and `high`."""
    return exact(name, generator(name).uniform(low, high, size))
