"""The process that runs every setting on one problem, and prints a row of JSON for each."""

import json
import statistics
import sys
import time
from ctypes import byref, c_size_t, c_void_p
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from harness.attention import inputs, op
from harness.attention.config import Setting
from harness.attention.reference import Array
from harness.attention.result import EXACT, Problem, Row, Trial
from harness.execute.ggml import Backend, GgmlError
from harness.measure import timing
from harness.records import structure


@dataclass(frozen=True)
class Request:
    """`settings` run after exact attention and the defaults of every version."""

    libraries: str
    device: str
    problem: Problem
    capture: str | None
    trials: int
    settings: list[Setting]


class Device(Backend):
    def restart(self) -> None:
        """Give back the scratch memory that earlier graphs left in the backend's pool."""
        self.invoke("backend_free", self.handle)
        self.handle = self.handles[0] = self._start(self.device)

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        device = self.invoke("backend_get_device", self.handle, returns=c_void_p)
        self.invoke("backend_dev_memory", device, byref(free), byref(total))
        return free.value


@dataclass(frozen=True)
class Measurement:
    output: Array
    ns: float
    memory: int
    options: dict[str, float]


def measure(device: Device, setting: Setting, problem: Problem, drawn: inputs.Operands, *, gpu: bool) -> Measurement:
    """On a GPU, replays are timed and the memory is all that the device gave. On the CPU, the one run is timed."""
    device.restart()
    free = device.free_memory()
    with device.graph() as graph:
        # Upstream's flash attention takes Q in F32 alone.
        q = graph.tensor("f32", drawn.q.shape[::-1])
        k, v = (graph.tensor(problem.type, array.shape[::-1]) for array in (drawn.k, drawn.v))
        mask = None if drawn.mask is None else graph.tensor("f16", drawn.mask.shape[::-1])
        options: dict[str, float] = {}
        if setting.version == EXACT:
            node = op.exact(device, graph, q, k, v, mask)
        else:
            reduced = {"n_rows": problem.shape.n2 or 0, "n_channels": problem.shape.d2 or 0}
            node, options = op.transformed(device, graph, setting.version, (q, k, v, mask), reduced | setting.options)
        graph.allocate([node])
        memory = node.nbytes
        for tensor, array in ((q, drawn.q), (k, drawn.k), (v, drawn.v), (mask, drawn.mask)):
            if tensor and array is not None:
                graph.write(tensor, array)
                memory += tensor.nbytes

        start = time.process_time_ns()
        graph.run()
        ns = float(time.process_time_ns() - start)
        if gpu:
            memory = max(memory, free - device.free_memory())
            ns = statistics.median(timing.time_replays(graph.run, 1))
        output = graph.read(node).reshape(problem.queries, problem.heads, -1).swapaxes(0, 1)
        return Measurement(output, ns, memory, options)


def relative_error(actual: Array, expected: Array) -> float | None:
    """In the Frobenius norm. None if it is not finite."""
    expected = expected.astype(np.float64)
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return error if np.isfinite(error) else None


def evaluate(device: Device, request: Request, *, gpu: bool) -> list[Row]:
    problem = request.problem
    capture = inputs.Capture.load(Path(request.capture)) if request.capture else None
    settings = [Setting(name, name) for name in (EXACT, *op.versions(device))] + request.settings
    rows = [Row(problem, setting.name, setting.version) for setting in settings]
    for seed in range(request.trials):
        drawn = inputs.draw(problem, seed, capture)
        # Exact attention is held to NumPy, and every later row to exact attention.
        expected = drawn.exact()
        for setting, row in zip(settings, rows, strict=True):
            try:
                if gpu and seed == 0:  # The first launch loads the kernels, whose code is not the op's memory.
                    measure(device, setting, problem, drawn, gpu=gpu)
                measured = measure(device, setting, problem, drawn, gpu=gpu)
            except GgmlError as error:
                if setting.version == EXACT:
                    raise
                row.declined = str(error)
                continue
            row.options = measured.options
            row.trials.append(Trial(seed, relative_error(measured.output, expected), measured.ns, measured.memory))
            if setting.version == EXACT:
                expected = measured.output
    return rows


def main() -> None:
    request = structure(Request, json.load(sys.stdin))
    try:
        rows = evaluate(Device(Path(request.libraries), request.device), request, gpu=request.device != "CPU")
    except (GgmlError, MemoryError, OSError) as error:
        sys.exit(f"cannot run exact attention: {error}")
    for row in rows:
        print(json.dumps(asdict(row)))


if __name__ == "__main__":
    main()
