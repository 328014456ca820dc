"""Folds signs and the Hadamard matrix into a model's weights, leaving what it computes unchanged.

A weight W becomes W D H, and llama.cpp feeds it H D x. D holds the signs, and both D and H are their own inverses.
The embedding's rows are rotated in the same way, so a tied output needs no copy.

Tensors are folded one at a time in float64, and stored in their own type. The signs depend only on a tensor's width.
"""

import filecmp
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import outputs, paths
from harness.console import note
from harness.errors import UserError
from harness.models import hadamard, inspect, writer
from harness.source import gguf_py

FLOAT_TYPES = ("F16", "BF16", "F32")
DEFAULT_BLOCK_LIMIT = 1024
BLOCK_LIMIT = 32768


def fold(source: Path, target: Path, block: int | None = None) -> int:
    """Write the folded model as one file, and return its block: by default the largest up to 1024 that fits."""
    model = inspect.validate(source)
    parts = [inspect.read(part, arrays=False) for part in model.parts]
    originals = [tensor for part in parts for tensor in part.tensors]
    _check_model(model, target)
    widths = _widths(model, parts[0], originals)
    block = _choose_block(widths, block)
    own = f"{source} folded in this way"
    outputs.require_replaceable(target, lambda existing: inspect.validate(existing).folded, own)

    note(f"folding {len(widths)} tensors with a block of {block}")
    tensors = [
        writer.Tensor(
            tensor.name,
            tuple(tensor.shape.tolist()[::-1]),
            tensor.tensor_type.name,
            _folded_chunks(tensor, block) if tensor.name in widths else [tensor.data],
        )
        for tensor in originals
    ]
    paths.require_space(target, sum(tensor.nbytes for tensor in tensors))
    header = _copy_metadata(inspect.read(source))
    hadamard.describe(header, widths, block)
    with paths.atomic_write(target) as partial:
        writer.write(partial, header, tensors)
        # Only the weights tell two folded models of one shape apart.
        outputs.require_replaceable(target, lambda existing: filecmp.cmp(existing, partial, shallow=False), own)
    note(
        f"only a llama.cpp that knows the key {inspect.FOLDED_KEY} can run this file, as the pinned one and its builds "
        "do. An older one loads it without a word, and writes gibberish"
    )
    return block


def _check_model(model: inspect.ModelInfo, target: Path) -> None:
    if target.exists() and any(map(target.samefile, model.parts)):
        raise UserError(f"{target} is the input. Name another file for the folded model.")
    if model.folded:
        raise UserError(f"{model.path} is already folded. Start from the original model.")
    if model.arch not in hadamard.ARCHITECTURES:
        raise UserError(
            f"llama.cpp cannot run a folded {model.arch!r} model. It accepts: {', '.join(hadamard.ARCHITECTURES)}."
        )
    if quantized := sorted(model.types.difference(FLOAT_TYPES)):
        raise UserError(
            f"{model.path} is quantized ({', '.join(quantized)}). "
            "Fold the F16, BF16 or F32 model, and then quantize the result with llama-quantize."
        )


def _widths(model: inspect.ModelInfo, reader: Any, tensors: list[Any]) -> dict[str, int]:
    """The input width of each tensor to fold."""
    # Multi-token prediction layers stay as they are: llama.cpp may skip them, and it refuses a missing folded weight.
    layers = inspect.value(reader, f"{model.arch}.block_count") or 0
    optional = inspect.value(reader, f"{model.arch}.nextn_predict_layers") or 0
    skipped = tuple(f"blk.{layer}." for layer in range(layers - optional, layers))
    widths = {
        tensor.name: int(tensor.shape[0])
        for tensor in tensors
        if hadamard.is_folded_tensor(tensor.name) and not tensor.name.startswith(skipped)
    }
    if hadamard.EMBEDDING not in widths:
        raise UserError(f"{model.path} has no {hadamard.EMBEDDING}. Name a whole model, not an adapter.")
    return widths


def _choose_block(widths: dict[str, int], block: int | None) -> int:
    largest = math.gcd(BLOCK_LIMIT, *widths.values())
    if block is None:
        block = max(2, min(largest, DEFAULT_BLOCK_LIMIT))
    if not 2 <= block <= BLOCK_LIMIT or block.bit_count() != 1:
        raise UserError(f"the block must be a power of two from 2 to {BLOCK_LIMIT}, not {block}.")
    for name, width in widths.items():
        if width % block:
            raise UserError(
                f"a block of {block} does not divide the width {width} of {name}. "
                f"The largest block that fits this model is {largest}."
            )
    return block


def _copy_metadata(reader: Any) -> Any:
    gguf = gguf_py.load()
    header = gguf.GGUFWriter(None, inspect.value(reader, "general.architecture"))
    header.data_alignment = int(reader.alignment)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "split.")) and key != "general.architecture" and field.data:
            header.add_key_value(key, _contents(field), field.types[0], sub_type=field.types[-1])
    return header


def _contents(field: Any) -> Any:
    """Strings stay bytes, since tokens and names need not be UTF-8."""
    if field.types[-1] != gguf_py.load().GGUFValueType.STRING:
        return field.contents()
    strings = [field.parts[index].tobytes() for index in field.data]
    return strings if len(field.types) > 1 else strings[0]


def _folded_chunks(tensor: Any, block: int) -> Iterator[NDArray[Any]]:
    type_name, width = tensor.tensor_type.name, int(tensor.shape[0])
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    signs = hadamard.signs(width)
    for part in np.array_split(rows, min(len(rows), math.ceil(tensor.n_elements / writer.CHUNK_ELEMENTS))):
        with np.errstate(over="ignore", invalid="ignore"):
            folded = writer.encode(hadamard.transform(writer.decode(part, type_name) * signs, block), type_name)
        if not np.isfinite(writer.decode(folded, type_name)).all():
            raise UserError(
                f"{tensor.name} is not finite in {type_name} once folded. "
                "Check the model's weights, or convert it with `--outtype f32`."
            )
        yield folded
