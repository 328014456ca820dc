"""What the cases of the reference checks have in common."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.execute.ggml import Backend

Array = NDArray[Any]
Trial = Callable[[Backend, np.random.Generator], float]
"""Builds and runs a graph. It returns its largest error, where 1 is the tolerance, or raises `Mismatch`."""
Cases = Iterator[tuple[str, Trial]]

# On CUDA the first run is direct, the second is captured and the rest are replays. Each has its own inputs.
RUNS = 4


class Mismatch(Exception):
    """A result is outside its tolerance. The message says where, and by how much."""


def on_graph(work: Callable[..., float], *args: object) -> Trial:
    """The trial that calls `work(*args, graph, rng)` with an empty graph."""

    def trial(backend: Backend, rng: np.random.Generator) -> float:
        with backend.graph() as graph:
            return work(*args, graph, rng)

    return trial


def require_close(what: str, actual: Array, exact: Array, tolerance: Array | float) -> float:
    """The largest error over its tolerance. Indices in the message are in NumPy's order, row length last."""
    errors = np.abs(actual - exact) / tolerance
    wrong = ~(errors <= 1)
    if not wrong.any():
        return float(errors.max())
    where = np.argwhere(wrong)
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    raise Mismatch(
        f"{what}: {len(where)} of {list(errors.shape)} values are wrong and {np.sum(~np.isfinite(actual))} not finite, "
        f"within {where.min(axis=0).tolist()} to {where.max(axis=0).tolist()}; {list(map(int, worst))} is "
        f"{actual[worst]:.6g} for {np.broadcast_to(exact, errors.shape)[worst]:.6g}, "
        f"{errors[worst]:.3g} times the tolerance"
    )
