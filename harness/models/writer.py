"""Writes a GGUF file piece by piece, so that memory use does not grow with the model."""

import itertools
import math
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import paths
from harness.source import gguf_py

CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. `shape` is in NumPy's order, and `chunks` yields its encoded data when it is due."""

    name: str
    shape: tuple[int, ...]
    type: str
    chunks: Iterable[NDArray[Any]]

    @property
    def nbytes(self) -> int:
        """The size of its data in the file."""
        gguf = gguf_py.load()
        return int(math.prod(gguf.quant_shape_to_byte_shape(self.shape, gguf.GGMLQuantizationType[self.type])))


def block_size(type_name: str) -> int:
    """How many weights share a scale in one of ggml's types."""
    gguf = gguf_py.load()
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0])


def encode(values: NDArray[Any], type_name: str) -> NDArray[Any]:
    """The rows of `values` in one of ggml's types."""
    gguf = gguf_py.load()
    encoded: NDArray[Any] = gguf.quantize(values.astype("float32"), gguf.GGMLQuantizationType[type_name])
    return encoded


def decode(data: NDArray[Any], type_name: str) -> NDArray[Any]:
    """The F32 values of rows in one of ggml's types."""
    gguf = gguf_py.load()
    values: NDArray[Any] = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    return values


@cache
def header_class() -> Any:
    """A `GGUFWriter` that packs a vocabulary's arrays at once. Upstream's takes over a second for a large one."""
    gguf = gguf_py.load()
    kinds = gguf.GGUFValueType

    class Header(gguf.GGUFWriter):  # type: ignore[name-defined, misc]
        def _pack_val(self, val: Any, vtype: int, add_vtype: bool, sub_type: int | None = None) -> Any:
            types = set(map(type, val)) if vtype == kinds.ARRAY and add_vtype and sub_type is None else None
            if types == {str}:
                items = (struct.pack("<Q", len(text)) + text for text in map(str.encode, val))
                return struct.pack("<IIQ", vtype, kinds.STRING, len(val)) + b"".join(items)
            if types == {int}:
                return struct.pack("<IIQ", vtype, kinds.INT32, len(val)) + np.array(val, "<i4").tobytes()
            return super()._pack_val(val, vtype, add_vtype, sub_type)

    return Header


def write(path: Path, header: Any, tensors: Sequence[Tensor], *, threads: int = 1) -> None:
    """Write the metadata of `header`, a `GGUFWriter` with no file, and then the tensors. It is all or nothing."""
    gguf = gguf_py.load()
    paths.require_space(path, sum(tensor.nbytes for tensor in tensors))
    for tensor in tensors:
        header.add_tensor_info(tensor.name, tensor.shape, None, tensor.nbytes, gguf.GGMLQuantizationType[tensor.type])
    with paths.atomic_write(path) as partial:
        with closing(header):
            header.write_header_to_file(partial)
            header.write_kv_data_to_file()
            header.write_ti_data_to_file()
        sizes = [partial.stat().st_size, *(tensor.nbytes for tensor in tensors)]
        *offsets, end = itertools.accumulate(header.ggml_pad(size, header.data_alignment) for size in sizes)
        os.truncate(partial, end)
        with ThreadPoolExecutor(threads) as pool:
            # After an error or Ctrl-C, `map` drops the tensors that have not begun.
            list(pool.map(_write_tensor, itertools.repeat(partial), offsets, tensors))


def _write_tensor(path: Path, offset: int, tensor: Tensor) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(chunk.data for chunk in tensor.chunks)
