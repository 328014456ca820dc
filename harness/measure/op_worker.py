"""The process that times op rows on one arm."""

import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.execute.ggml import Backend, GgmlError, Graph, Tensor
from harness.measure import fills, timing
from harness.measure.graphs import GraphSpec, OpCase

# Repeated, this byte is a small positive number in every floating-point type.
_CONSTANT_BYTE = 0x3C
# Quantizers that search for their scales are slow, so they get only so many rows of a pattern.
_QUANTIZED_ROWS = 32


@lru_cache(8)
def _pattern(backend: Backend, type: str, fill: str, row_length: int) -> NDArray[np.uint8]:
    values = fills.pattern(fill, row_length)
    if backend.is_quantized(type) and fill not in fills.ORDERED:
        return np.tile(backend.encode(type, values[:_QUANTIZED_ROWS]), len(values) // _QUANTIZED_ROWS)
    return backend.encode(type, values)


def add_copy(graph: Graph, spec: GraphSpec, first: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Add the graph once more, on its own tensors but for those that it shares with the `first` copy."""
    tensors = {}
    for leaf in spec.inputs:
        if first and leaf.role == "shared":
            tensors[leaf.name] = first[leaf.name]
        else:
            tensors[leaf.name] = graph.tensor(leaf.type, leaf.sizes, weight=leaf.role != "activation")
    for node in spec.nodes:
        args = [tensors[arg] if isinstance(arg, str) else arg for arg in node.args]
        tensors[node.name] = graph.call(node.call, *args, hint=node.hint)
    return tensors


def _fill(backend: Backend, graph: Graph, spec: GraphSpec, copies: list[dict[str, Tensor]]) -> None:
    for leaf in spec.inputs:
        first, *others = (copy[leaf.name] for copy in copies)
        if leaf.values:
            graph.tile(first, backend.encode(leaf.type, np.array(leaf.values)))
        elif leaf.fill == "constant":
            graph.memset(first, _CONSTANT_BYTE)
        else:
            row_length = leaf.sizes[0] if leaf.fill in fills.ORDERED else 0
            graph.tile(first, _pattern(backend, leaf.type, leaf.fill, row_length))
        if leaf.role != "shared":
            for other in others:
                graph.copy(first, other)


def _run(backend: Backend, case: OpCase, mode: timing.Mode) -> timing.Timing:
    spec, timed = case.graph, mode == "time"
    with backend.graph() as probe:
        add_copy(probe, spec)
        tensors = probe.count_tensors()
    if mode == "build":
        return timing.Timing(case.name, [], 0)
    with backend.graph(case.max_copies * tensors) as graph:
        first = add_copy(graph, spec)
        nbytes = sum(round(leaf.read * first[leaf.name].nbytes) for leaf in spec.inputs if leaf.role != "shared")
        nbytes += sum(first[name].nbytes for name in spec.outputs)
        count = timing.count_copies(case, nbytes) if timed else 1
        copies = [first] + [add_copy(graph, spec, first) for _ in range(count - 1)]
        graph.allocate([copy[name] for copy in copies for name in spec.outputs])
        _fill(backend, graph, spec, copies)
        graph.run()
        return timing.Timing(case.name, timing.time_replays(graph.run, count) if timed else [], nbytes)


def _launch_marker(backend: Backend) -> None:
    """Launch a kernel that no row uses, so that a trace can be cut into rows."""
    with backend.graph() as graph:
        graph.allocate([graph.call("arange", 0.0, 1.0, 1.0)])
        graph.run()


def main() -> None:
    request = timing.read_request()
    doing = "start"
    try:
        backend = Backend(Path(request.libraries), request.device)
        for case in request.cases:
            doing = f"run {case.name!r}"
            if request.mode == "trace":
                _launch_marker(backend)
            timing.reply(_run(backend, case, request.mode))
    except (GgmlError, OSError) as error:
        sys.exit(f"cannot {doing}: {error}")


if __name__ == "__main__":
    main()
