"""RoPE at far positions against float64, in the pattern that ends in the stores to the KV cache.

The first pair must be within 0.2% of float64, and the others within 0.2% more than the CPU's worst. The pin fails this.
"""

import itertools
from typing import Any

import numpy as np
from numpy.random import Generator

from harness.check.trial import RUNS, Array, Cases, on_graph, require_close
from harness.execute.ggml import Graph, Tensor

MODES = {"normal": 0, "neox": 2, "imrope": 40}
POSITIONS = (131_071, 1_048_575)
FIRST_PAIR_ERROR = 0.002

_HEAD, _Q_HEADS, _KV_HEADS, _CELLS = 128, 4, 2, 16
_BASE = 1e6
_EPS = 1e-6


def rotate(
    call: Any, x: Tensor, positions: Tensor, mode: str, *, factors: Tensor | None = None, yarn: bool = False
) -> Any:
    """The node of RoPE over whole heads. `imrope` takes four positions a token."""
    head = x.shape[0]
    scaling = (512, _BASE, 0.25 if yarn else 1.0, float(yarn), 1.0, 32.0, 1.0)
    if mode != "imrope":
        return call("rope_ext", x, positions, factors, head, MODES[mode], *scaling)
    sections = np.array([head // 4, head // 8, head // 8, 0], np.int32)
    return call("rope_multi", x, positions, factors, head, sections, MODES[mode], *scaling)


def cases() -> Cases:
    for position, mode, normed, tokens in itertools.product(POSITIONS, MODES, (True, False), (1, 3)):
        yield f"{position=} mode={mode} {normed=} {tokens=}", on_graph(_trial, position, mode, normed, tokens)


def _trial(last: int, mode: str, normed: bool, tokens: int, graph: Graph, rng: Generator) -> float:
    copies = 4 if mode == "imrope" else 1
    positions, cells = graph.tensor("i32", [copies * tokens]), graph.tensor("i64", [tokens])
    q, k, v = (graph.tensor("f32", [_HEAD, heads, tokens]) for heads in (_Q_HEADS, _KV_HEADS, _KV_HEADS))
    k_cache, v_cache = (graph.tensor("f16", [_HEAD * _KV_HEADS, _CELLS]) for _ in range(2))
    weight, weights = graph.tensor("f32", [_HEAD], weight=True), rng.uniform(0.5, 1.5, _HEAD)

    def turned(x: Tensor) -> Any:
        x = graph.call("mul", graph.call("rms_norm", x, _EPS), weight) if normed else x
        return rotate(graph.call, x, positions, mode)

    def store(cache: Tensor, x: Tensor) -> Tensor:
        width = cache.shape[0]
        return graph.call("set_rows", cache, graph.call("view_2d", x, width, tokens, x.nbytes // tokens, 0), cells)

    # As in a model, Q has a reader that comes after the stores.
    rotated = turned(q)
    output = graph.call("scale", rotated, 1.0)
    graph.allocate([rotated, store(k_cache, turned(k)), store(v_cache, v), output])
    graph.write(weight, weights)

    worst = 0.0
    for run in range(RUNS):
        at, rows = np.arange(last - tokens + 1, last + 1), rng.permutation(_CELLS)[:tokens]
        values = {x: rng.standard_normal((tokens, *x.shape[1::-1])).astype(np.float32) for x in (q, k, v)}
        for tensor, data in values.items():
            graph.write(tensor, data)
        graph.write(positions, np.tile(at, copies))
        graph.write(cells, rows)
        graph.run()
        angles = at[:, None, None] * _BASE ** (-np.arange(0, _HEAD, 2) / _HEAD)
        for name, x, got in (("Q", q, graph.read(output)), ("K", k, graph.read(k_cache)[rows])):
            exact = values[x].astype(np.float64)
            if normed:
                exact *= weights / np.sqrt(np.mean(exact**2, axis=-1, keepdims=True) + _EPS)
            # What is left of the turn, in radians, and of the length, as a share.
            left = _pairs(got.reshape(exact.shape), mode) / _pairs(exact, mode) * np.exp(-1j * angles) - 1
            what = f"run {run}, the error of {name} by token, head and pair"
            worst = max(worst, require_close(what, np.abs(left), np.zeros(1), _tolerance(at, angles)))
    return worst


def _pairs(values: Array, mode: str) -> Array:
    first, second = (values[..., ::2], values[..., 1::2]) if mode == "normal" else np.split(values, 2, axis=-1)
    pairs: Array = first.astype(np.float64) + 1j * second.astype(np.float64)
    return pairs


def _tolerance(positions: Array, angles: Array) -> Array:
    """The first pair's angle is exact in F32. The others may be as far off as the worst of the CPU's products."""
    factors = np.full(angles.shape, _BASE ** (-2 / _HEAD), np.float32)
    factors[:, 0, 0] = positions
    tolerance = np.full(angles.shape, np.abs(np.cumprod(factors, axis=-1, dtype=np.float32) - angles).max())
    tolerance[..., 0] = 0
    tolerance += FIRST_PAIR_ERROR
    return tolerance
