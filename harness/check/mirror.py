"""Builds a ggml graph and its float64 reference side by side, with the error that each value may have.

An F32 result may be off by 2e-5 of its value plus its tensor's RMS. A mat-vec also rounds each activation to 1/127 of
the largest in its block of 32. The variance of those roundings is carried through the weights, and each output may be
off by 6.5 standard deviations. Outside the strict cases the reference adds what upstream's kernels lose: a step in F16,
a block's sum in F16 where the format has an offset, and blocks of 256 for the K-quants and IQ4_XS.

A product in BF16 rounds each activation and weight, and the scale and offset that 16 or 32 weights share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.check.formats import FORMATS, Matrix
from harness.check.trial import RUNS, Array, Trial, on_graph, require_close
from harness.execute.ggml import HINT_HADAMARD, Graph, Tensor
from harness.models import hadamard

Q8_BLOCK = 32
Q8_MAX = 127

_SIGMAS = 6.5  # one normal value in ten billion lies further out
_F32_ERROR = 2e-5
_HALF_EPSILON = 2.0**-11
_BF16_SIGMA = 2.0**-7 / 12**0.5  # of a value just above a power of two
_SUM_EPSILON = 2.0**-15  # of each term of a long sum in F32
_NEGLIGIBLE = 1e-30
_SILU_SLOPE = 1.1


@dataclass(frozen=True)
class Node:
    """A tensor, its exact values as [run, row, column], and the standard deviation that rounding to q8 adds."""

    tensor: Tensor
    values: Array
    sigma: Array | float = 0.0

    @property
    def width(self) -> int:
        return int(self.values.shape[-1])


class Mirror:
    """The ops of a graph. Only `add` and `swiglu` take the inexact result of a `mul_mat`.

    With `strict`, a product may lose only what our mat-vec does. Without, also what upstream's kernels do.
    """

    def __init__(self, graph: Graph, strict: bool = False) -> None:
        self._graph, self._strict = graph, strict
        self._inputs: list[tuple[Tensor, Array]] = []
        self._weights: list[tuple[Tensor, Array]] = []

    def input(self, values: Array, type_name: str = "f32", *, repeat: int = 1) -> Node:
        """A leaf with new values in each run. Its rows come `repeat` times over, and the reference holds them once."""
        stored = values.astype(np.float16 if type_name == "f16" else np.float32)
        tensor = self._graph.tensor(type_name, [values.shape[2], values.shape[1] * repeat])
        self._inputs.append((tensor, np.tile(stored, (1, repeat, 1))))
        return Node(tensor, stored.astype(np.float64))

    def mul(self, x: Node, weight: Array) -> Node:
        tensor = self._weight("f32", [x.width], weight)
        return Node(self._graph.call("mul", x.tensor, tensor), x.values * weight.astype(np.float32))

    def scale(self, x: Node, factor: float) -> Node:
        return Node(self._graph.call("scale", x.tensor, factor), x.values * factor)

    def rms_norm(self, x: Node, eps: float = 1e-6) -> Node:
        values = x.values / np.sqrt(np.mean(x.values**2, axis=-1, keepdims=True) + eps)
        return Node(self._graph.call("rms_norm", x.tensor, eps), values)

    def reshape(self, x: Node, width: int) -> Node:
        values = x.values.reshape(RUNS, -1, width)
        return Node(self._graph.call("reshape_2d", x.tensor, width, values.shape[1]), values)

    def columns(self, x: Node, start: int, width: int) -> Node:
        """A view of part of each row."""
        size = np.dtype(np.float32).itemsize
        view = self._graph.call("view_2d", x.tensor, width, x.values.shape[1], x.width * size, start * size)
        return Node(view, x.values[..., start : start + width])

    def fwht(self, x: Node) -> Node:
        """The dense matrix is never written, so a fall back to a plain product gives a wrong result."""
        dense = self._graph.tensor("f32", [x.width, x.width], weight=True)
        tensor = self._graph.call("mul_mat", dense, x.tensor, hint=HINT_HADAMARD)
        return Node(tensor, hadamard.transform(x.values, x.width))

    def mul_mat(self, matrix: Matrix, x: Node) -> Node:
        """Each activation is rounded to a step of its block's largest over 127."""
        layout = FORMATS[matrix.type]
        variance = _rounding_variance(x.values, Q8_BLOCK)
        if not self._strict and layout.span != Q8_BLOCK:
            variance = np.maximum(variance, _rounding_variance(x.values, layout.span))
        variance += ((_SUM_EPSILON if self._strict else _HALF_EPSILON) * x.values) ** 2
        variance = variance @ np.square(matrix.values).T
        if not self._strict and layout.sums:
            # A block's sum is multiplied by the weights' offset, which is about as large as the largest of them.
            sums = x.values.reshape(RUNS, -1, x.width // Q8_BLOCK, Q8_BLOCK).sum(axis=-1)
            offsets = np.abs(matrix.values).reshape(-1, x.width // Q8_BLOCK, Q8_BLOCK).max(axis=-1)
            variance += np.square(_HALF_EPSILON * sums) @ np.square(offsets).T
        if x.values.shape[1] >= (self._graph.bf16_columns or np.inf):
            variance = np.maximum(variance, _bf16_variance(matrix.values, x.values))
        sigma = np.sqrt(variance)
        weights = self._weight(matrix.type, matrix.values.shape[::-1], matrix.data)
        return Node(self._graph.call("mul_mat", weights, x.tensor), x.values @ matrix.values.T, sigma)

    def add_zeros(self, x: Node) -> Node:
        """Adds a bias of zeros. With nothing to fuse, a small product of a few columns would take upstream's kernel."""
        zeros = self._weight("f32", [x.width], np.zeros(x.width))
        return Node(self._graph.call("add", x.tensor, zeros), x.values, x.sigma)

    def add(self, a: Node, b: Node) -> Node:
        return Node(self._graph.call("add", a.tensor, b.tensor), a.values + b.values, a.sigma + b.sigma)

    def swiglu(self, gate: Node, up: Node) -> Node:
        silu = gate.values * (1 + np.tanh(gate.values / 2)) / 2
        sigma = _SILU_SLOPE * gate.sigma * (np.abs(up.values) + _SIGMAS * up.sigma) + np.abs(silu) * up.sigma
        return Node(self._graph.call("swiglu_split", gate.tensor, up.tensor), silu * up.values, sigma)

    def worst_error(self, outputs: Sequence[Node]) -> float:
        """Run the graph in aliased buffers, as a model's is. Return the largest error, where 1 is the tolerance."""
        self._graph.allocate([output.tensor for output in outputs], reuse_memory=True)
        for tensor, data in self._weights:
            self._graph.write(tensor, data)
        errors = []
        for run in range(RUNS):
            for tensor, values in self._inputs:
                self._graph.write(tensor, values[run])
            self._graph.run()
            for index, output in enumerate(outputs):
                exact = output.values[run]
                sigma = np.broadcast_to(output.sigma, output.values.shape)[run]
                tolerance = _SIGMAS * sigma + _F32_ERROR * (np.abs(exact) + np.sqrt(np.mean(exact**2))) + _NEGLIGIBLE
                actual = self._graph.read(output.tensor).reshape(-1, *exact.shape)
                errors.append(require_close(f"run {run}, output {index}", actual, exact, tolerance))
        return float(np.max(errors))

    def _weight(self, type_name: str, shape: Sequence[int], data: Array) -> Tensor:
        tensor = self._graph.tensor(type_name, shape, weight=True)
        self._weights.append((tensor, data))
        return tensor


def mirrored(build: Callable[..., list[Node]], *args: object, strict: bool = False) -> Trial:
    """The trial of the outputs that `build(*args, mirror, rng)` returns."""

    def work(graph: Graph, rng: np.random.Generator) -> float:
        mirror = Mirror(graph, strict)
        return mirror.worst_error(build(*args, mirror, rng))

    return on_graph(work)


def _bf16_variance(weights: Array, x: Array) -> Array:
    groups, inputs = weights.reshape(len(weights), -1, 16), x.reshape(*x.shape[:2], -1, 16)
    variance: Array = 2 * np.square(x) @ np.square(weights).T
    variance += np.square(inputs.sum(axis=-1)) @ np.square(np.abs(groups).max(axis=-1)).T
    for group in range(groups.shape[1]):
        variance += np.square(inputs[:, :, group] @ groups[:, group].T)
    return _BF16_SIGMA**2 * variance


def _rounding_variance(values: Array, block: int) -> Array:
    """Of each value. Values that all lie on their blocks' grids lose nothing."""
    blocks = values.reshape(-1, block)
    step = np.abs(blocks).max(axis=1, keepdims=True) / Q8_MAX
    on_grid = not np.fmod(blocks, np.where(step, step, 1)).any()
    variance: Array = np.zeros_like(blocks) + (0 if on_grid else step**2 / 12)
    return variance.reshape(values.shape)
