"""The seeded graphs that are compared with NumPy. Each case adds its ops to a `Mirror`, and returns its outputs.

Each graph is allocated as a model's is, so that nodes reuse memory, and runs four times with new inputs: directly, for
the capture and in two replays.

- fwht: widths 64 to 32,768, F32 and F16, with and without signs, and straight after an op that writes its input. The
  dense matrix is allocated but never written, so a silent fall back to a dense product fails. The pin has no transform
  above 8192, so the legacy arm stops there.
- matvec: every format with random bytes, random shapes and 1 to 8 columns. Each shape also runs with activations on the
  8-bit grid, which have no rounding error, so that one wrong weight fails in the longest rows.
- wide: the same for up to 257 columns, where products round to BF16.
- graphs: norm, weight, signs, FWHT and mat-vec with each ending, with stages left out, read again or marked as outputs,
  and with strided and unaligned inputs.

To add a case, add a `Pattern` or a builder. `python -m harness.check.references --help` shows how to run one alone.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.check.formats import FORMATS, matrix
from harness.check.mirror import Q8_BLOCK, Q8_MAX, Mirror, Node, mirrored
from harness.check.trial import RUNS, Array, Cases
from harness.models import hadamard, writer

Stage = Literal["input", "norm", "weight", "signs", "fwht"]

FWHT_WIDTHS = tuple(1 << power for power in range(6, 16))
PIN_FWHT_LIMIT = 8192  # above this, the pin's CUDA backend has no transform and multiplies by the dense matrix
MATVEC_COLUMNS = 8
LONGEST_ROW = 20000
STAGES: tuple[Stage, ...] = ("input", "norm", "weight", "signs", "fwht")


def fwht(limit: int) -> Cases:
    """Every width up to `limit`, from F32 and F16, with and without signs, and after an op in the same graph."""
    for width in FWHT_WIDTHS:
        if width > limit:
            return
        for type_name, signs, (rows, repeat) in itertools.product(("f32", "f16"), (False, True), _fwht_rows(width)):
            name = f"width={width} type={type_name} signs={signs} rows={rows * repeat}"
            yield name, mirrored(_fwht, width, type_name, signs, rows, repeat)
        yield f"width={width} after an op", mirrored(_fwht_after_op, width)


def _fwht_rows(width: int) -> list[tuple[int, int]]:
    """One row, a few, and enough to give every multiprocessor work, or to fill 8 MiB."""
    return [(1, 1), (5, 1), (3, min(101, (1 << 21) // (3 * width)))]


def _fwht(
    width: int, type_name: str, signs: bool, rows: int, repeat: int, mirror: Mirror, rng: np.random.Generator
) -> list[Node]:
    x = mirror.input(rng.standard_normal((RUNS, rows, width)), type_name, repeat=repeat)
    return [mirror.fwht(mirror.mul(x, hadamard.signs(width)) if signs else x)]


def _fwht_after_op(width: int, mirror: Mirror, rng: np.random.Generator) -> list[Node]:
    """In the last run the op writes ones, so anything but zeros after the first value is stale data."""
    values = rng.standard_normal((RUNS, 1, width))
    values[-1] = 0.5
    return [mirror.fwht(mirror.scale(mirror.input(values), 2.0))]


def matvec(*, strict: bool = False, small: bool = False, longest: int = LONGEST_ROW, seed: int = 0) -> Cases:
    """Random row lengths and row counts in each format, for 1 to 8 columns. `small` suits an emulated GPU."""
    rng = np.random.default_rng(seed)
    most_weights = 2 * longest if small else 4e6
    # One column is what a model mostly runs, and has kernels of its own.
    column_counts = [1] * (1 if small else 4) + list(range(1, MATVEC_COLUMNS + 1))
    for type_name, columns in itertools.product(FORMATS, column_counts):
        block = writer.block_size(type_name)
        width = block * int(np.exp(rng.uniform(0, np.log(max(2, longest / block)))))
        rows = int(np.exp(rng.uniform(0, np.log(np.clip(most_weights / width, 2, 300 if small else 5000)))))
        ours = strict and not _takes_few_row_mmq(type_name, width, columns)
        for on_grid in (False, True):
            name = f"type={type_name} width={width} rows={rows} columns={columns} on_grid={on_grid}"
            yield name, mirrored(_matvec, type_name, width, rows, columns, on_grid, strict=ours)


def wide(*, small: bool = False) -> Cases:
    """The same for the columns of steps and prompts, whose counts take turns."""
    rng = np.random.default_rng(0)
    counts = itertools.cycle((9, 16, 31, 64, 65, 150, 257))
    for type_name, _ in itertools.product(FORMATS, range(1 if small else 3)):
        block, columns = writer.block_size(type_name), next(counts)
        width = block * int(np.exp(rng.uniform(0, np.log((1024 if small else LONGEST_ROW / 2) / block))))
        rows = int(np.exp(rng.uniform(0, np.log(40 if small else 600))))
        name = f"type={type_name} width={width} rows={rows} columns={columns}"
        yield name, mirrored(_matvec, type_name, width, rows, columns, True, strict=True)


def _takes_few_row_mmq(type_name: str, width: int, columns: int) -> bool:
    """Whether the patched arm may run that kernel of upstream's, which keeps a block's sum in F16 for these types."""
    return type_name in ("Q4_K", "Q5_K") and width >= 2048 and width % 512 == 0 and columns >= 5


def _matvec(
    type_name: str, width: int, rows: int, columns: int, on_grid: bool, mirror: Mirror, rng: np.random.Generator
) -> list[Node]:
    """Activations on the q8 grid lose nothing to rounding, so one wrong weight in a long row shows."""
    blocks: Array = rng.standard_normal((RUNS * columns * width // Q8_BLOCK, Q8_BLOCK))
    if on_grid:
        blocks = np.round(blocks * Q8_MAX / np.abs(blocks).max(axis=1, keepdims=True)) / 64
    blocks *= 2.0 ** rng.integers(-1, 2, (len(blocks), 1))
    # For these two, upstream keeps the product of the two scales in F16, where that of small weights is subnormal.
    weights = matrix(type_name, rows, width, rms=1.0 if type_name in ("Q4_1", "Q5_1") else None)
    product = mirror.mul_mat(weights, mirror.input(blocks.reshape(RUNS, columns, width)))
    return [mirror.add_zeros(product) if 1 < columns <= MATVEC_COLUMNS else product]


@dataclass(frozen=True)
class Pattern:
    """A variation on the chain of norm, weight, signs, FWHT and mat-vec.

    `skip` leaves stages out, and `offset` makes the input a view that starts there. `stage` is also read before or
    after the mat-vec, or through a view, or is an output, as `use` says.
    """

    tail: Literal["plain", "residual", "siblings", "gated"] = "residual"
    skip: tuple[Stage, ...] = ()
    offset: int | None = None
    stage: Stage | None = None
    use: Literal["before", "after", "view", "output"] | None = None

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in vars(self).items() if value not in (None, ()))


PATTERNS = (
    *(
        Pattern(tail, skip)
        for tail in ("plain", "residual", "siblings", "gated")
        for skip in ((), ("signs", "fwht"), ("norm", "weight"), ("weight", "signs"))
    ),
    *(Pattern("plain", stage=stage, use=use) for stage in STAGES for use in ("before", "after", "view", "output")),
    *(Pattern(skip=skip, offset=offset) for skip in ((), ("norm", "weight")) for offset in (0, 1, 64)),
)

# Type, width, block and columns. Nine columns are too many for a mat-vec.
_CHAIN_SHAPES = (
    ("Q2_0", 512, 512, 1),
    ("Q2_0", 2048, 512, 1),
    ("Q2_0", 1024, 1024, 3),
    ("Q2_0", 576, 64, 2),
    ("Q2_0", 512, 512, 9),
    ("Q1_0", 1024, 512, 8),
    ("Q8_0", 1024, 512, 1),
)


def graphs() -> Cases:
    """Every pattern that a fusion has to get right or leave alone, in every shape."""
    for (type_name, width, block, columns), pattern in itertools.product(_CHAIN_SHAPES, PATTERNS):
        name = f"{pattern} type={type_name} width={width} block={block} columns={columns}"
        yield name, mirrored(_chain, pattern, type_name, width, block, columns)


def _chain(
    pattern: Pattern, type_name: str, width: int, block: int, columns: int, mirror: Mirror, rng: np.random.Generator
) -> list[Node]:
    # The scaling puts the input in the compute buffer, where a later node can take its memory.
    padding = 0 if pattern.offset is None else 128
    source = mirror.scale(mirror.input(rng.standard_normal((RUNS, columns, width + padding))), 2.0)
    x = source if pattern.offset is None else mirror.columns(source, pattern.offset, width)

    steps: dict[Stage, Callable[[Node], Node]] = {
        "norm": mirror.rms_norm,
        "weight": lambda node: mirror.mul(node, rng.uniform(0.5, 1.5, width)),
        "signs": lambda node: mirror.mul(node, hadamard.signs(width)),
        "fwht": lambda node: mirror.fwht(mirror.reshape(node, block)),
    }
    stages: dict[Stage, Node] = {"input": x}
    last = x
    for stage, step in steps.items():
        if stage not in pattern.skip:
            last = stages[stage] = step(last)
    activations = last if "fwht" in pattern.skip else mirror.reshape(last, width)

    def project(seed: int, rows: int = width) -> Node:
        return mirror.mul_mat(matrix(type_name, rows, width, seed), activations)

    tails = {
        "plain": lambda: [project(0)],
        "residual": lambda: [mirror.add(project(0), x)],
        "siblings": lambda: [project(0), project(1, 66), project(2, 7)],
        "gated": lambda: [mirror.swiglu(project(0), project(1))],
    }
    outputs = tails[pattern.tail]()
    if pattern.stage is None:
        return outputs
    shared = stages[pattern.stage]
    if pattern.use == "output":
        return [*outputs, shared]
    reader = mirror.scale(mirror.reshape(shared, Q8_BLOCK) if pattern.use == "view" else shared, 3.0)
    return [reader, *outputs] if pattern.use == "before" else [*outputs, reader]
