"""The Hadamard transform, and the `prism.hadamard` metadata that tells llama.cpp to apply it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"

# What `load_hparams_hadamard` in upstream's llama-model.cpp accepts.
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
_FOLDABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)


def transform(values: NDArray[Any], block: int) -> NDArray[np.float64]:
    """The normalized Sylvester Walsh-Hadamard transform of each run of `block` values along the last axis."""
    result = np.array(values, dtype=np.float64, order="C")
    for level in range(block.bit_length() - 1):
        low, high = result.reshape(-1, 2, 1 << level).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    result /= np.sqrt(block)
    return result


def is_folded_tensor(name: str) -> bool:
    """Whether a folded model stores this tensor rotated."""
    return name == EMBEDDING or _FOLDABLE.fullmatch(name) is not None


def signs(width: int) -> NDArray[np.int64]:
    """The +1 and -1 that multiply every input of this width before its transform."""
    return np.random.default_rng(width).integers(2, size=width) * 2 - 1


def describe(header: Any, widths: Mapping[str, int], block: int, *, grouped: bool = False) -> None:
    """Tell a `GGUFWriter` which tensors are folded, given the input width of each.

    With `grouped`, `ssm_out` reads its value heads grouped by key head.
    """
    distinct = sorted(set(widths.values()))
    tied = OUTPUT not in widths
    header.add_prism_hadamard_version(2 if tied else 1)
    header.add_prism_hadamard_tied_output(tied)
    header.add_prism_hadamard_block_size(block)
    header.add_prism_hadamard_transform("normalized-sylvester-walsh-hadamard")
    header.add_prism_hadamard_axis("input-last-dimension")
    header.add_prism_hadamard_sign_mode("explicit")
    header.add_prism_hadamard_sign_widths(distinct)
    header.add_prism_hadamard_sign_values(np.concatenate([signs(width) for width in distinct]).tolist())
    header.add_prism_hadamard_weight_names([name for name in widths if name != EMBEDDING])
    header.add_prism_hadamard_inverse_weight_names([EMBEDDING])
    header.add_prism_hadamard_gdn_v_grouped(grouped)
