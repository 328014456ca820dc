"""Random-weight GGUF models in real shapes, and LoRA adapters for them.

Each projection keeps the size of its input, and the residual branches together add about as much as the embedding
holds, so every sublayer moves the logits. The tokenizer has every byte, so it takes any text. A folded shape has the
stored weights of the unfolded one, so the two cost the same to read but give different logits.
"""

import hashlib
import itertools
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import outputs, paths
from harness.console import note
from harness.errors import UserError
from harness.models import hadamard, inspect, layout, mixes, random_weights, shapes, writer
from harness.models.inspect import RANDOM_WEIGHTS_KEY
from harness.models.shapes import Shape
from harness.source import gguf_py

LORA_RANK = 16
LORA_GAIN = 0.3
_THREADS = 4  # Enough to keep the one file busy.
_RECIPE = (hadamard.__file__, layout.__file__, mixes.__file__, random_weights.__file__, __file__)


def ensure(spec: str) -> Path:
    """The cached model of a spec such as `9b` or `9b-folded`, written first if need be."""
    shape = shapes.get(spec)
    return _cached(shape.spec, shape, write_model)


def ensure_lora(spec: str) -> Path:
    """The cached adapter for the model of a spec, written first if need be."""
    shape = shapes.get(spec)
    return _cached(f"{shape.spec}-lora", shape, write_lora)


def write_to(shape: Shape, path: Path, *, lora: bool) -> None:
    """Write a model or its adapter to a user's path, replacing nothing but an earlier copy of the same."""

    def is_own(existing: Path) -> bool:
        reader = inspect.read(existing, arrays=False)
        found = [inspect.value(reader, key) for key in (RANDOM_WEIGHTS_KEY, "general.name", "general.type")]
        return found == [True, _name(shape), "adapter" if lora else None]

    outputs.require_replaceable(path, is_own, f"the random-weight {'adapter' if lora else 'model'} {shape.spec}")
    (write_lora if lora else write_model)(shape, path)


def write_model(shape: Shape, path: Path) -> None:
    """Write a model. The same shape gives the same bytes."""
    gguf = gguf_py.load()
    tensors = _tensors(shape)
    header = _header(shape)
    header.add_file_type(gguf.LlamaFileType[mixes.file_type(shape.type)])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    layout.describe(shape, header)
    _add_tokenizer(header, shape.vocab)
    if shape.folded:
        widths = {tensor.name: tensor.shape[-1] for tensor in tensors if hadamard.is_folded_tensor(tensor.name)}
        hadamard.describe(header, widths, shape.block, grouped=shape.linear_value_heads > shape.linear_key_heads)
    writer.write(path, header, tensors, threads=_THREADS)


def write_lora(shape: Shape, path: Path) -> None:
    """Write an adapter for each foldable matrix in a model's layers."""
    header = _header(shape)
    header.add_type("adapter")
    header.add_string("adapter.type", "lora")
    header.add_float32("adapter.lora.alpha", LORA_RANK)
    factors = []
    for tensor in _tensors(shape):
        if tensor.name.startswith("blk.") and hadamard.is_folded_tensor(tensor.name):
            rows, columns = tensor.shape
            factors += [
                random_weights.matrix(f"{tensor.name}.lora_a", LORA_RANK, columns, "F16", 1 / math.sqrt(columns)),
                random_weights.matrix(
                    f"{tensor.name}.lora_b", rows, LORA_RANK, "F16", LORA_GAIN / math.sqrt(LORA_RANK)
                ),
            ]
    writer.write(path, header, factors)


def _cached(name: str, shape: Shape, write: Callable[[Shape, Path], None]) -> Path:
    """Files are named after their shape and the code that makes them, so that a stale one is never used."""
    recipe = hashlib.sha256(repr(shape).encode() + b"".join(Path(file).read_bytes() for file in _RECIPE))
    path = paths.home() / "models" / f"{name}.{recipe.hexdigest()[:8]}.gguf"
    if not path.exists():
        note(f"writing the random-weight model {name}")
        for stale in set(path.parent.glob(f"{name}.{'[0-9a-f]' * 8}.gguf")) - {path}:
            stale.unlink(missing_ok=True)
        write(shape, path)
    return path


def _tensors(shape: Shape) -> list[writer.Tensor]:
    tensors = list(layout.tensors(shape))
    for tensor in tensors:
        folded = shape.folded and hadamard.is_folded_tensor(tensor.name)
        multiple = math.lcm(writer.block_size(tensor.type), shape.block if folded else 1)
        if tensor.shape[-1] % multiple:
            raise UserError(f"in the shape {shape.name!r}, the rows of {tensor.name} must be a multiple of {multiple}.")
    return tensors


def _name(shape: Shape) -> str:
    return f"{shape.spec} (random weights)"


def _header(shape: Shape) -> Any:
    header = writer.header_class()(None, shape.arch)
    header.add_name(_name(shape))
    header.add_bool(RANDOM_WEIGHTS_KEY, True)
    return header


def _add_tokenizer(header: Any, size: int) -> None:
    """A SentencePiece vocabulary: every byte, so that any text can be encoded, and then short runs of letters."""
    kinds = gguf_py.load().TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL, "▁": kinds.NORMAL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "▁")
    )
    tokens |= dict.fromkeys(itertools.islice(words, size - len(tokens)), kinds.NORMAL)
    header.add_tokenizer_model("llama")
    header.add_token_list(list(tokens))
    header.add_token_types([int(kind) for kind in tokens.values()])
