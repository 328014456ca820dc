"""The Q, K and V of a trial: seeded draws, or the heads in a file that `harness capture` wrote.

A capture has one head of each layer, after RoPE, in a fixed shuffled order. `eval` applies no mask, so its queries see
later keys, which they never do in the model. With one query the problem is the model's own last step.
"""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import paths
from harness.attention.reference import Array
from harness.attention.result import Problem, Shape
from harness.errors import UserError

FORMAT = 1
TYPES = {"f16": np.float16, "f32": np.float32}
DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], Array]] = {
    "uniform": lambda random, size: random.uniform(-25, 25, size),
    "normal": lambda random, size: random.standard_normal(size),
}


@dataclass(frozen=True)
class Capture:
    """`heads` is (heads, 3, n, d): Q, K and V of one head in each of several layers. `source` says whose."""

    heads: Array
    source: str

    def fits(self, shape: Shape) -> bool:
        return bool(shape.n <= self.heads.shape[2] and shape.d == self.heads.shape[3])

    def save(self, path: Path) -> None:
        with paths.atomic_write(path) as partial, partial.open("wb") as file:
            np.savez(file, format=FORMAT, heads=self.heads, source=self.source)

    @classmethod
    def load(cls, path: Path) -> "Capture":
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                version, heads, source = int(file["format"]), file["heads"], str(file["source"])
            if version != FORMAT:
                raise UserError(f"{path} has format {version}, and this harness reads {FORMAT}. Update ggml-kernels.")
            if heads.ndim != 4 or heads.shape[1] != 3 or not heads.size or not np.isfinite(heads).all():
                raise ValueError("it holds no finite Q, K and V")
        except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged, or is no capture: {error}. Run `harness capture` again.") from None
        return cls(heads, source)


def draw(problem: Problem, seed: int, capture: Capture | None) -> tuple[Array, Array, Array]:
    """Rounded to the problem's type. A capture gives its head `seed`. Fewer queries than rows are the last ones."""
    n, d = problem.shape.n, problem.shape.d
    if capture:
        values = capture.heads[seed, :, :n]
    else:
        values = DISTRIBUTIONS[problem.inputs](np.random.default_rng(seed), (3, n, d))
    q, k, v = values.astype(TYPES[problem.type])
    return q[n - problem.queries :], k, v
