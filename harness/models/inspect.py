"""Opens a GGUF file, and says clearly what is wrong with one that cannot be used."""

import hashlib
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import UserError
from harness.source import download, gguf_py

RANDOM_WEIGHTS_KEY = "ggml_kernels.random_weights"
FOLDED_KEY = "prism.hadamard.version"
MAX_ENTRIES = 100_000
MAX_STRINGS = 10_000_000

# The magic, the version, and the numbers of tensors and of keys.
_HEADER = struct.Struct("<4sIQQ")


@dataclass(frozen=True)
class ModelInfo:
    """What the harness needs to know of a model. `types` are the ggml types of its matrices.

    `sizes` has the bytes of each tensor.
    """

    parts: list[Path]
    arch: str
    random_weights: bool
    folded: bool
    types: frozenset[str]
    sizes: dict[str, int]

    @property
    def path(self) -> Path:
        return self.parts[0]

    def sha256(self) -> str:
        """That of the file, or of its parts' hashes."""
        first, *others = hashes = list(map(download.sha256, self.parts))
        return hashlib.sha256("".join(hashes).encode()).hexdigest() if others else first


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
                if count > MAX_STRINGS:
                    raise ValueError(f"an array has more than the limit of {MAX_STRINGS:,} strings")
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
        magic, version, *counts = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != b"GGUF":
        raise UserError(f"{path} is not a GGUF file. Convert it with llama.cpp's convert_hf_to_gguf.py.")
    if version and not version & 0xFFFF:
        raise UserError(f"{path} is big-endian. Change its byte order with gguf-py's gguf_convert_endian.py.")
    if max(counts) > MAX_ENTRIES:
        raise UserError(
            f"{path} is damaged, or has more than the limit of {MAX_ENTRIES:,} tensors or keys. "
            "Download or write it again."
        )
    try:
        return (gguf_py.load().GGUFReader if arrays else _skimming_reader())(path)
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Download or write it again.") from None


def value(reader: Any, key: str) -> Any:
    """The value of a metadata key, or None."""
    field = reader.get_field(key)
    return field.contents() if field else None


def validate(path: Path) -> ModelInfo:
    """Describe a model, once it is known to be whole, in one file or in parts."""
    reader = read(path, arrays=False)
    if (kind := value(reader, "general.type")) in ("adapter", "mmproj", "imatrix"):
        raise UserError(f"{path} holds an {kind}, not a model. Name the model that it belongs to.")
    parts = _parts(path, value(reader, "split.count") or 1)
    tensors = [*reader.tensors, *(tensor for part in parts[1:] for tensor in read(part, arrays=False).tensors)]
    arch = value(reader, "general.architecture")
    if not arch or not tensors:
        raise UserError(f"{path} is a GGUF file, but holds no model. Name a model's file, or the first of its parts.")
    return ModelInfo(
        parts=parts,
        arch=arch,
        random_weights=bool(value(reader, RANDOM_WEIGHTS_KEY)),
        folded=FOLDED_KEY in reader.fields,
        types=frozenset(tensor.tensor_type.name for tensor in tensors if len(tensor.shape) > 1),
        sizes={tensor.name: int(tensor.n_bytes) for tensor in tensors},
    )


def _parts(path: Path, count: int) -> list[Path]:
    """The files of a model, as llama.cpp finds them from the name of the first."""
    if count == 1:
        return [path]
    ending = f"-of-{count:05}.gguf"
    stem = path.name.removesuffix(f"-00001{ending}")
    if stem == path.name:
        raise UserError(f"{path} is one of a model's {count} parts. Name the first, which ends in -00001{ending}.")
    parts = [path.with_name(f"{stem}-{number:05}{ending}") for number in range(1, count + 1)]
    if missing := [part for part in parts if not part.is_file()]:
        raise UserError(f"the model lacks its part {missing[0]}. Put all {count} parts in one folder.")
    return parts
