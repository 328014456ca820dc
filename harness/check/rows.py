"""Seeded trials of ARGMAX, TOP_K, CUMSUM and TRI against NumPy, over random shapes, views and special values.

`strict` asks for all that our kernels promise. Without it, a trial asks only what ggml's CPU ops do.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from harness.check.trial import RUNS, Array, Cases, on_graph
from harness.execute.ggml import Graph, Tensor

Shape = tuple[int, int, int, int]
"""In NumPy's order, row length last."""

Fill = Callable[[Generator, Shape], Array]

MAX_SORTED = 1024
RANDOM_SHAPES = 40

_F32 = 4
_SUM_ERROR = 1e-6
_MOST_VALUES = 100_000
_SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38, 1, -1], np.float32)
# ggml's numbers for the kinds of triangle, and which side of which diagonal each keeps.
_TRIANGLES = {0: (np.triu, 0), 1: (np.triu, 1), 2: (np.tril, 0), 3: (np.tril, -1)}


def _normal(rng: Generator, shape: Shape) -> Array:
    return rng.standard_normal(shape)


def _integers(rng: Generator, shape: Shape) -> Array:
    return rng.integers(-3, 4, shape)


def _spike(rng: Generator, shape: Shape) -> Array:
    """One huge or non-finite value in each row, which must leave the sums before it alone."""
    values = _integers(rng, shape).astype(np.float32)
    spikes = rng.choice([1e10, np.inf, -np.inf, np.nan], (*shape[:-1], 1))
    np.put_along_axis(values, rng.integers(shape[-1], size=spikes.shape), spikes, axis=-1)
    return values


_RANKED: dict[str, Fill] = {
    "normal": _normal,
    "ascending": lambda rng, shape: np.sort(_normal(rng, shape)),
    "descending": lambda rng, shape: -np.sort(_normal(rng, shape)),
    "constant": lambda rng, shape: np.full(shape, rng.choice(_SPECIAL[2:])),
    "ties": _integers,
    "close": lambda rng, shape: (0x3F800000 + rng.integers(600, size=shape, dtype=np.int32)).view(np.float32),
    "masked": lambda rng, shape: np.where(rng.random(shape) < 0.002, _normal(rng, shape), -np.inf),
    "tiny": lambda rng, shape: rng.choice(_SPECIAL[4:8], shape, p=[0.3, 0.3, 0.01, 0.39]),
    "special": lambda rng, shape: rng.choice(_SPECIAL, shape),
    "nan": lambda rng, shape: np.where(rng.random(shape) < 2 / shape[-1], -np.inf, np.nan),
}
_WITH_NAN = ("special", "nan")
_SUMMED: dict[str, Fill] = {"integers": _integers, "normal": _normal, "spike": _spike}
_VIEWS = ("none", "padded", "none", "permuted", "offset", "transposed")


@dataclass(frozen=True)
class Input:
    """An operand: its shape, how it lies in memory, and what it holds."""

    shape: Shape
    view: str
    fill: str

    def __str__(self) -> str:
        return f"shape={'x'.join(map(str, self.shape))} view={self.view} fill={self.fill}"

    def steps(self) -> tuple[int, list[int]]:
        """The position of the first value, and the stride of each dimension."""
        order = {"permuted": (3, 1, 2, 0), "transposed": (2, 3, 1, 0)}.get(self.view, (3, 2, 1, 0))
        strides, size = [0] * 4, 1
        for dimension in order:
            strides[dimension] = size
            size = size * self.shape[dimension] + (3 if self.view == "padded" else 0)
        return int(self.view == "offset"), strides


def _runs(
    graph: Graph, rng: Generator, operand: Input, fill: Fill, op: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Array, Array | None]]:
    """The values and the result of each run. None if the input was changed, or the same one gave other bytes."""
    offset, strides = operand.steps()
    memory = np.full(offset + 1 + np.dot(np.subtract(operand.shape, 1), strides), np.inf, np.float32)
    values = np.lib.stride_tricks.as_strided(memory[offset:], operand.shape, np.multiply(strides, _F32))
    source = graph.tensor("f32", [len(memory)])

    order = (2, 3, 1, 0) if operand.view == "transposed" else (3, 2, 1, 0)
    sizes, steps = [operand.shape[d] for d in order], [strides[d] * _F32 for d in order[1:]]
    view = graph.call("view_4d", source, *sizes, *steps, offset * _F32)
    output = op(graph.call("transpose", view) if operand.view == "transposed" else view)
    graph.allocate([output])

    previous = b""
    for run in range(RUNS):
        repeated = run == RUNS - 1
        if not repeated:
            values[...] = fill(rng, operand.shape)
        graph.write(source, memory)
        graph.run()
        result = graph.read(output).reshape(*operand.shape[:-1], -1)
        sound = graph.read(source).tobytes() == memory.tobytes() and (not repeated or result.tobytes() == previous)
        previous = result.tobytes()
        yield values, result if sound else None


def _inputs(rng: Generator, widths: list[int], fills: list[str], views: tuple[str, ...], dims: int) -> Iterator[Input]:
    """The given widths, at which a kernel changes its method, and random ones."""
    widths += [int(np.exp(rng.uniform(0, np.log(_MOST_VALUES)))) for _ in range(RANDOM_SHAPES)]
    for width, fill in zip(widths, itertools.cycle(fills), strict=False):
        most = min(2000, max(2, _MOST_VALUES // (2 * width))) ** (1 / dims)
        counts = [int(rng.uniform(1, most + 1)) if dimension >= 3 - dims else 1 for dimension in range(3)]
        yield Input((counts[0], counts[1], counts[2], width), str(rng.choice(views)), fill)


def _ranking(values: Array) -> Array:
    """NumPy sorts NaN last, and takes -0 for +0."""
    return np.argsort(-values, axis=-1, kind="stable")


def _error(right: bool) -> float:
    return 0.0 if right else math.inf


def argmax(strict: bool) -> Cases:
    """The CPU takes no transposed view."""
    widths = [1, 16, 17, 512, 513, 1025, 16384, 16385, 131073, 248320]
    for operand in _inputs(np.random.default_rng(1), widths, list(_RANKED), _VIEWS if strict else _VIEWS[:-1], 1):
        yield str(operand), on_graph(_argmax, operand)


def _argmax(operand: Input, graph: Graph, rng: Generator) -> float:
    runs = _runs(graph, rng, operand, _RANKED[operand.fill], partial(graph.call, "argmax"))
    return _error(all(got is not None and np.array_equal(got, _ranking(values)[..., :1]) for values, got in runs))


def top_k(strict: bool) -> Cases:
    """The CPU promises the right values, in any order, from evenly spaced rows with no NaN."""
    rng = np.random.default_rng(2)
    fills = [fill for fill in _RANKED if strict or fill not in _WITH_NAN]
    edges = [(32, 32), (33, 33), (4097, 1024), (8193, 1025), (32768, 2048), (32769, 32769), (70001, 8193)]
    edges += [(131072, 8192), (151937, 1024)]
    operands = _inputs(rng, [width for width, _ in edges], fills, _VIEWS if strict else ("none", "offset"), 3)
    for index, operand in enumerate(operands):
        k = edges[index][1] if index < len(edges) else int(np.exp(rng.uniform(0, np.log(operand.shape[-1] + 1))))
        yield f"k={k} {operand}", on_graph(_top_k, operand, k, strict)
    for (width, k), fill in itertools.product([(50000, 40), (150001, 1000)], fills):
        operand = Input((1, 1, 1, width), "none", fill)
        yield f"k={k} {operand}", on_graph(_top_k, operand, k, strict)


def _top_k(operand: Input, k: int, strict: bool, graph: Graph, rng: Generator) -> float:
    def right(values: Array, got: Array) -> bool:
        best = _ranking(values)[..., :k]
        if strict:
            return np.array_equal(got, best) if k <= MAX_SORTED else np.array_equal(np.sort(got), np.sort(best))
        if got.min() < 0 or got.max() >= values.shape[-1]:
            return False
        chosen, wanted = (np.sort(np.take_along_axis(values, indices, -1)) for indices in (got, best))
        return bool(np.diff(np.sort(got)).all()) and np.array_equal(chosen, wanted)

    runs = _runs(graph, rng, operand, _RANKED[operand.fill], lambda x: graph.call("top_k", x, k))
    return _error(all(got is not None and right(values, got) for values, got in runs))


def cumsum(strict: bool) -> Cases:
    """The CPU takes no transposed view."""
    widths = [1_100_001, 16384, 16385, 248320, 1, 17, 512, 513, 1025]
    for operand in _inputs(np.random.default_rng(3), widths, list(_SUMMED), _VIEWS if strict else _VIEWS[:-1], 3):
        yield str(operand), on_graph(_cumsum, operand)


def _cumsum(operand: Input, graph: Graph, rng: Generator) -> float:
    worst = 0.0
    for values, got in _runs(graph, rng, operand, _SUMMED[operand.fill], partial(graph.call, "cumsum")):
        exact, size = np.cumsum(values, -1, np.float64), np.cumsum(np.abs(values), -1, np.float64)
        # Sums of small integers are exact in any order.
        inexact = np.isfinite(size) & ((size > 2**24) | (operand.fill == "normal"))
        if got is None or not np.array_equal(got[~inexact], exact[~inexact], equal_nan=True):
            return math.inf
        worst = np.max(np.abs(got[inexact] - exact[inexact]) / (_SUM_ERROR * size[inexact]), initial=worst)
    return float(worst)


def tri(strict: bool) -> Cases:
    """The CPU promises all of it."""
    rng = np.random.default_rng(4)
    for type_name, kind, multiple in itertools.product(("f32", "f16", "bf16"), _TRIANGLES, (1, 2, 4, 8)):
        n = multiple * (2 * int(rng.integers(12)) + 1)
        shape = (int(rng.integers(1, 4)), int(rng.integers(1, 4)), n, n)
        offset = int(rng.random() < 0.25)
        yield f"type={type_name} kind={kind} {shape=} {offset=}", on_graph(_tri, type_name, kind, shape, offset)


def _tri(type_name: str, kind: int, shape: Shape, offset: int, graph: Graph, rng: Generator) -> float:
    count = math.prod(shape)
    source = graph.tensor(type_name, [offset + count])
    flat = graph.call("view_1d", source, count, offset * source.nbytes // (offset + count))
    triangle = graph.call("tri", graph.call("reshape_4d", flat, *shape[::-1]), kind)
    output = graph.call("cpy", triangle, graph.tensor("f32", shape[::-1]))
    graph.allocate([output])

    keep, diagonal = _TRIANGLES[kind]
    for _ in range(RUNS):
        values = rng.choice(np.concatenate([np.arange(1, 30), _SPECIAL[:4]]), offset + count)
        graph.write(source, values)
        graph.run()
        if not np.array_equal(graph.read(output).reshape(shape), keep(values[offset:].reshape(shape), diagonal), True):
            return math.inf
    return 0.0


GROUPS = {"argmax": argmax, "top-k": top_k, "cumsum": cumsum, "tri": tri}
