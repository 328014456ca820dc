"""Runs one graph twice: on the device in reused memory, and on the CPU node by node with dequantized weights.

Each row of each output and cache must be within 6% in RMS after a product or attention, and within 0.3% before any.
Stale or skipped values are off by about 100%.
"""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.random import Generator

from harness.check import formats
from harness.check.scheduled import ScheduledGraph, scheduled
from harness.check.trial import Array, Mismatch, require_close
from harness.execute.ggml import Backend, Tensor

Action = Literal["read", "read-view", "read-on-cpu", "output", "write", "write-view"]
Fill = Callable[[Generator], Array]

# A direct run, the capture and a replay; and as many again after the change.
_RUNS = 3
# The RMS error of a row over its RMS: after a product or attention, which round their operands, and before any.
_ROUNDED_ERROR = 0.06
_EXACT_ERROR = 0.003
_PEAK_OVER_RMS = 5
_SHORT_ROW = 32
_ROUNDING_OPS = ("mul_mat", "flash_attn_ext")
_VIEW_OPS = ("view", "reshape", "permute", "transpose", "cpy", "set_rows", "scale_inplace")


@dataclass(frozen=True)
class Event:
    """Something done to the stage `target` once the stage `after` is there, or with None only in the changed graph."""

    action: Action
    target: int
    after: int | None


@dataclass(frozen=True)
class Script:
    """What happens around a pattern. With `watch`, a callback reads the input of each product."""

    events: Sequence[Event] = ()
    watch: bool = False
    changes: bool = False


class Builder:
    """What a pattern builds its graph with. A stage is an F32 input or node that is no view."""

    def __init__(self, graph: ScheduledGraph, script: Script, *, reference: bool) -> None:
        self._graph, self._script, self._reference = graph, script, reference
        self._leaves: list[Tensor] = []
        self.weights: dict[Tensor, Array] = {}
        self.inputs: dict[Tensor, Fill] = {}

    def build(self, pattern: "Pattern", seed: int, *, changed: bool = False) -> None:
        """Add the pattern's nodes in place of any earlier ones. It gets the same leaves each time."""
        self._graph.clear()
        self.changed = changed
        self.stages: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.products: dict[int, Tensor] = {}
        self.rounded: set[Tensor] = set()
        self.names: dict[Tensor, str] = {}
        self.listing: list[str] = []
        self._next_leaf = 0
        pattern(self, np.random.default_rng(seed))
        for event in self._script.events:
            if changed and event.after is None:
                self.do(event.action, self.stages[event.target])

    def input(self, shape: Sequence[int], fill: Fill | None = None, type_name: str = "f32") -> Tensor:
        """A leaf with new values in each run, by default normal ones."""
        tensor = self._leaf(type_name, shape, weight=False)
        self.inputs[tensor] = fill or (lambda rng: rng.standard_normal(shape[::-1], np.float32))
        return self._stage(tensor)

    def cache(self, shape: Sequence[int], fill: Fill | None = None, type_name: str = "f32") -> Tensor:
        """An input that the graph writes to, and that is compared afterwards."""
        tensor = self.input(shape, fill, type_name)
        self.outputs.append(tensor)
        self.rounded.add(tensor)
        return tensor

    def weight(self, values: Array) -> Tensor:
        tensor = self._leaf("f32", values.shape[::-1], weight=True)
        self.weights[tensor] = values
        return tensor

    def product(self, type_name: str, rows: int, x: Tensor) -> Tensor:
        matrix = formats.matrix(type_name, rows, x.shape[0], self._next_leaf)
        weights = self._leaf("f32" if self._reference else type_name, [x.shape[0], rows], weight=True)
        self.weights[weights] = matrix.values if self._reference else matrix.data
        node = self._node("mul_mat", weights, x)
        self.products[node.address] = x
        return self._stage(node)

    def op(self, name: str, *args: Any, hint: int = 0) -> Tensor:
        """The node `ggml_<name>(ctx, *args)`."""
        node = self._node(name, *args, hint=hint)
        return node if name.startswith(_VIEW_OPS) else self._stage(node)

    def set(self, setter: str, node: Tensor, value: int) -> None:
        self._graph.set(setter, node, value)

    def do(self, action: Action, tensor: Tensor) -> None:
        """Give a stage another reader, make it an output, or negate it in place. A view is of its first half."""
        if action.endswith("-view"):
            tensor = self._node("view_1d", tensor, max(1, int(np.prod(tensor.shape)) // 2), 0)
        if action.startswith("write"):
            self._node("scale_inplace", tensor, -1.0)
            return
        if action != "output":
            tensor = self._node("scale", tensor, 3.0, on_cpu=action == "read-on-cpu")
        self._graph.keep(tensor)
        self.outputs.append(tensor)
        self.listing.append(f"output {self.names[tensor]}")

    def _leaf(self, type_name: str, shape: Sequence[int], *, weight: bool) -> Tensor:
        if self._next_leaf == len(self._leaves):
            self._leaves.append(self._graph.tensor(type_name, shape, weight=weight))
        tensor = self._leaves[self._next_leaf]
        self.names[tensor] = f"{'w' if weight else 'x'}{self._next_leaf}:{tensor.type}{list(shape)}".replace(" ", "")
        self._next_leaf += 1
        return tensor

    def _node(self, name: str, *args: Any, hint: int = 0, on_cpu: bool = False) -> Tensor:
        node = self._graph.call(name, *args, hint=hint)
        self._graph.add(node, on_cpu=on_cpu)
        operands = [arg for arg in args if isinstance(arg, Tensor)]
        if (name in _ROUNDING_OPS and not hint) or self.rounded.intersection(operands):
            self.rounded.add(node)
        self.names[node] = f"n{len(self.names) - self._next_leaf}"
        call = f"{'fwht' if hint else name}{'@cpu' * on_cpu}({','.join(self.names[each] for each in operands)})"
        self.listing.append(f"{self.names[node]}={call}")
        return node

    def _stage(self, tensor: Tensor) -> Tensor:
        if tensor.type == "f32":
            self.stages.append(tensor)
            for event in self._script.events:
                if event.after == len(self.stages) - 1:
                    self.do(event.action, self.stages[event.target])
        return tensor


Pattern = Callable[[Builder, Generator], None]
"""Adds nodes, and names its outputs with `do`. The same random numbers must give the same graph."""


@dataclass(frozen=True)
class _Reading:
    what: str
    values: Array
    error: float
    listing: list[str]


def count_stages(backend: Backend, pattern: Pattern, seed: int) -> int:
    with scheduled(backend, reference=True) as graph:
        builder = Builder(graph, Script(), reference=True)
        builder.build(pattern, seed)
        return len(builder.stages)


def compare(backend: Backend, pattern: Pattern, script: Script, seed: int) -> float:
    """The largest error, where 1 is the tolerance. A `Mismatch` lists the graph."""
    expected, actual = (_evaluate(backend, pattern, script, seed, reference) for reference in (True, False))
    worst = 0.0
    for right, got in zip(expected, actual, strict=True):
        try:
            worst = max(worst, _judge(got, right.values))
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch}\n  " + "\n  ".join(textwrap.wrap(" ".join(got.listing), 160))) from None
    return worst


def _judge(got: _Reading, exact: Array) -> float:
    """Each value and each row has to be close. Where the reference itself has NaN, the graph was given NaN."""
    given = np.isnan(exact) & np.isnan(got.values)
    actual, exact = (np.where(given, 0, values).astype(np.float64) for values in (got.values, exact))
    if exact.shape[-1] < _SHORT_ROW:
        actual, exact = actual.reshape(1, -1), exact.reshape(1, -1)
    size = np.sqrt(np.mean(exact**2, axis=-1, keepdims=True)) + 1e-30
    peak = require_close(got.what, actual, exact, _PEAK_OVER_RMS * got.error * (size + np.abs(exact)))
    rms = np.sqrt(np.mean((actual - exact) ** 2, axis=-1, keepdims=True)) / size
    return max(peak, require_close(f"{got.what}, the relative RMS error of each row", rms, np.zeros(1), got.error))


def _evaluate(backend: Backend, pattern: Pattern, script: Script, seed: int, reference: bool) -> list[_Reading]:
    readings, rng = [], np.random.default_rng([seed, 1])
    with scheduled(backend, reference=reference) as graph:
        builder = Builder(graph, script, reference=reference)
        watched: dict[int, Array] = {}
        builder.build(pattern, seed)
        graph.place_leaves()
        for tensor, values in builder.weights.items():
            graph.write(tensor, values)
        for changed in (False, True) if script.changes else (False,):
            if not reference:
                builder.build(pattern, seed, changed=changed)
                graph.reserve()
            builder.build(pattern, seed, changed=changed)
            graph.place_nodes(reuse_memory=not reference)
            if script.watch:
                graph.watch(builder.products, lambda node: watched.update({node: graph.values(builder.products[node])}))
            for run in range(_RUNS):
                for tensor, fill in builder.inputs.items():
                    graph.write(tensor, fill(rng))
                graph.run()
                seen = [(x, "in the callback, ", watched.pop(node)) for node, x in builder.products.items() if watched]
                for tensor, when, values in (*seen, *((each, "", graph.values(each)) for each in builder.outputs)):
                    what = f"run {run}{' after the change' * changed}, {when}{builder.names[tensor]}"
                    error = _ROUNDED_ERROR if tensor in builder.rounded else _EXACT_ERROR
                    readings.append(_Reading(what, values, error, builder.listing))
    return readings
