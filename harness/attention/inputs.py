"""The Q, K and V of a trial: seeded draws, or the heads in a file that `harness capture` wrote.

A capture has one head of each layer, after RoPE, in a fixed shuffled order. `eval` runs it both under the model's mask
and with none. Format 1 has no masks.
"""

import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import paths
from harness.attention import reference
from harness.attention.reference import Array
from harness.attention.result import Problem, Shape
from harness.errors import UserError

FORMAT = 2
TYPES = {"f16": np.float16, "f32": np.float32}
DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], Array]] = {
    "uniform": lambda random, size: random.uniform(-25, 25, size),
    "normal": lambda random, size: random.standard_normal(size),
}

_HEADS_AT_ONCE = 4


@dataclass(frozen=True)
class Capture:
    """`heads` is (heads, 3, n, d): Q, K and V of one head in each of several layers. `source` says whose.

    `spans` is (heads, n, 2): the first and the last row that each query sees.
    """

    heads: Array
    source: str
    spans: Array | None = None

    def fits(self, shape: Shape) -> bool:
        return bool(shape.n <= self.heads.shape[2] and shape.d == self.heads.shape[3])

    def save(self, path: Path) -> None:
        with paths.atomic_write(path) as unfinished, unfinished.open("wb") as file:
            masks: dict[str, Any] = {} if self.spans is None else {"spans": self.spans}
            np.savez(file, format=FORMAT, heads=self.heads, source=self.source, **masks)

    @classmethod
    def load(cls, path: Path) -> "Capture":
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                version, heads, source = int(file["format"]), file["heads"], str(file["source"])
                spans = file.get("spans")
            if not 1 <= version <= FORMAT:
                raise UserError(f"{path} has format {version}, and this harness reads {FORMAT}. Update ggml-kernels.")
            if heads.ndim != 4 or heads.shape[1] != 3 or not heads.size or not np.isfinite(heads).all():
                raise ValueError("it holds no finite Q, K and V")
            if spans is not None and (spans.shape != (len(heads), heads.shape[2], 2) or spans.dtype.kind != "i"):
                raise ValueError("its masks do not fit its heads")
        except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged, or is no capture: {error}. Run `harness capture` again.") from None
        return cls(heads, source, spans)


@dataclass(frozen=True)
class Operands:
    """Q, K and V are (heads, rows, d), and the mask is (queries, n)."""

    q: Array
    k: Array
    v: Array
    mask: Array | None

    def exact(self) -> Array:
        attend = partial(reference.exact, mask=self.mask)
        with ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            return np.concatenate(list(pool.map(attend, np.split(self.q, len(self.k)), self.k, self.v)))


def causal_mask(problem: Problem) -> Array:
    n = problem.shape.n
    return _mask(np.stack([np.zeros(n), np.arange(n)], axis=1), problem)


def draw(problem: Problem, seed: int, capture: Capture | None) -> Operands:
    """Rounded to the problem's type. A capture gives its head `seed`. Fewer queries than rows are the last ones."""
    n, d = problem.shape.n, problem.shape.d
    if capture:
        q, k, v = capture.heads[seed, :, None, :n]
    else:
        random, distribution = np.random.default_rng(seed), DISTRIBUTIONS[problem.inputs]
        sizes = [(problem.heads, n if problem.heads == 1 else problem.queries, d), *[(problem.kv_heads, n, d)] * 2]
        q, k, v = (distribution(random, size) for size in sizes)
    mask = None
    if problem.masked:
        mask = _mask(capture.spans[seed], problem) if capture and capture.spans is not None else causal_mask(problem)
    q, k, v = (values.astype(TYPES[problem.type]) for values in (q[:, -problem.queries :], k, v))
    return Operands(q, k, v, mask)


def _mask(spans: Array, problem: Problem) -> Array:
    n = problem.shape.n
    first, last = spans[n - problem.queries : n].T[..., None]
    return np.where((first <= np.arange(n)) & (np.arange(n) <= last), np.float16(0), np.float16(-np.inf))
