"""Opens a GGUF file, and says clearly what is wrong with one that cannot be used."""

import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import UserError
from harness.source import gguf_py

RANDOM_WEIGHTS_KEY = "ggml_kernels.random_weights"
FOLDED_KEY = "prism.hadamard.version"


@dataclass(frozen=True)
class ModelInfo:
    """What the harness needs to know of a model. `types` are the ggml types of its matrices."""

    path: Path
    arch: str
    random_weights: bool
    folded: bool
    types: frozenset[str]


@cache
def _skimming_reader() -> Any:
    """A `GGUFReader` that steps over arrays. Upstream's takes many seconds to index a large vocabulary."""
    gguf = gguf_py.load()

    class SkimmingReader(gguf.GGUFReader):  # type: ignore[name-defined, misc]
        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, raw_type)
            data = memoryview(self.data)
            item_type, count = struct.unpack_from("<IQ", data, start)
            end = start + struct.calcsize("<IQ")
            if item_type == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
            return end - start, [], [], [gguf.GGUFValueType.ARRAY]

    return SkimmingReader


def read(path: Path, *, arrays: bool = True) -> Any:
    """A `GGUFReader` of the file. It is much quicker without the `arrays` of the metadata."""
    if not path.is_file():
        raise UserError(f"there is no model file at {path}. Check the path.")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UserError(f"{path} is not a GGUF file. Convert it with llama.cpp's convert_hf_to_gguf.py.")
    try:
        return (gguf_py.load().GGUFReader if arrays else _skimming_reader())(path)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Download or write it again.") from None


def value(reader: Any, key: str) -> Any:
    """The value of a metadata key, or None."""
    field = reader.get_field(key)
    return field.contents() if field else None


def validate(path: Path) -> ModelInfo:
    """Describe a model, once it is known to be a whole GGUF file."""
    reader = read(path, arrays=False)
    arch = value(reader, "general.architecture")
    if not arch or not reader.tensors:
        raise UserError(f"{path} is a GGUF file, but holds no model. Name a model's file, or the first of its parts.")
    return ModelInfo(
        path=path,
        arch=arch,
        random_weights=bool(value(reader, RANDOM_WEIGHTS_KEY)),
        folded=FOLDED_KEY in reader.fields,
        types=frozenset(tensor.tensor_type.name for tensor in reader.tensors if len(tensor.shape) > 1),
    )
