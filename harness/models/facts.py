"""What a model's header says: its keys, and the weights that a token reads."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness.models import hadamard, inspect, layout, shapes, writer
from harness.source import gguf_py

_LOOKED_UP = re.compile(r"token_embd|position_embd|token_types")


@dataclass(frozen=True)
class Weights:
    """A tensor. `dims` is 2 for a matrix, and 3 for those of experts."""

    name: str
    type: str
    dims: int
    nbytes: int


@dataclass(frozen=True)
class Facts:
    """`keys` has the metadata's scalars without the architecture's prefix, and the sizes of attention's heads."""

    arch: str
    keys: dict[str, Any]
    tensors: list[Weights]

    @classmethod
    def of(cls, arch: str, metadata: dict[str, Any], tensors: list[Weights]) -> Self:
        keys = {key.removeprefix(f"{arch}."): value for key, value in metadata.items()} | {"architecture": arch}
        width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
        if isinstance(width, int) and isinstance(heads, int) and heads:
            keys = dict.fromkeys(("attention.key_length", "attention.value_length"), width // heads) | keys
        return cls(arch, keys, tensors)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        info = inspect.validate(path)
        readers = [inspect.read(part, arrays=False) for part in info.parts]
        texts = (gguf_py.load().GGUFValueType.STRING, gguf_py.load().GGUFValueType.ARRAY)
        metadata = {key: field.contents() for key, field in readers[0].fields.items() if field.types[0] not in texts}
        tensors = [
            Weights(each.name, each.tensor_type.name, len(each.shape), int(each.n_bytes))
            for reader in readers
            for each in reader.tensors
        ]
        return cls.of(info.arch, metadata, tensors)

    @classmethod
    def of_shape(cls, spec: str) -> Self:
        """Those of the file that `model synth` would write."""
        shape = shapes.get(spec)
        header, tensors = writer.header_class()(None, shape.arch), list(layout.tensors(shape))
        layout.describe(shape, header)
        if shape.folded:
            header.add_prism_hadamard_block_size(shape.block)
        metadata = {key: field.value for key, field in header.kv_data[0].items()}
        return cls.of(shape.arch, metadata, [Weights(t.name, t.type, len(t.shape), t.nbytes) for t in tensors])

    def read_by_a_token(self) -> dict[Weights, float]:
        """Its bytes of each tensor: of the experts only those that it uses, and none of a table that it looks up."""
        used, experts = self.keys.get("expert_used_count"), self.keys.get("expert_count")
        tied = all(tensor.name != hadamard.OUTPUT for tensor in self.tensors)
        return {
            tensor: tensor.nbytes * (used / experts if "_exps." in tensor.name and used and experts else 1)
            for tensor in self.tensors
            if not _LOOKED_UP.search(tensor.name) or (tied and tensor.name == hadamard.EMBEDDING)
        }

    def bytes_a_token(self) -> float:
        return math.fsum(self.read_by_a_token().values())

    def main_bits(self) -> float:
        """The bits a weight of the main type."""
        gguf = gguf_py.load()
        weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.main_type()]]
        return float(8 * nbytes / weights)

    def main_type(self) -> str:
        """The type of which a token reads the most bytes."""
        read = self.read_by_a_token()
        types = sorted({tensor.type for tensor in self.tensors})
        return max(types, key=lambda name: sum(nbytes for tensor, nbytes in read.items() if tensor.type == name))
