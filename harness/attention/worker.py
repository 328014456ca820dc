"""The process that runs every setting on one problem, and prints a row of JSON for each."""

import json
import statistics
import sys
import time
from ctypes import byref, c_size_t, c_void_p
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from harness.attention import inputs, op, reference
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


def measure(device: Device, setting: Setting, problem: Problem, values: tuple[Array, ...], *, gpu: bool) -> Measurement:
    """On a GPU, replays are timed and the memory is all that the device gave. On the CPU, the one run is timed."""
    device.restart()
    free = device.free_memory()
    with device.graph() as graph:
        # Upstream's flash attention takes Q in F32 alone.
        types = ("f32", problem.type, problem.type)
        q, k, v = (graph.tensor(type, array.shape[::-1]) for type, array in zip(types, values, strict=True))
        options: dict[str, float] = {}
        if setting.version == EXACT:
            node = op.exact(device, graph, q, k, v)
        else:
            reduced = {"n_rows": problem.shape.n2 or 0, "n_channels": problem.shape.d2 or 0}
            node, options = op.transformed(device, graph, setting.version, (q, k, v, None), reduced | setting.options)
        graph.allocate([node])
        for tensor, array in zip((q, k, v), values, strict=True):
            graph.write(tensor, array)

        start = time.process_time_ns()
        graph.run()
        ns = float(time.process_time_ns() - start)
        memory = q.nbytes + k.nbytes + v.nbytes + node.nbytes
        if gpu:
            memory = max(memory, free - device.free_memory())
            ns = statistics.median(timing.time_replays(graph.run, 1))
        return Measurement(graph.read(node).reshape(values[0].shape), ns, memory, options)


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
        q, k, v = values = inputs.draw(problem, seed, capture)
        # Exact attention is held to NumPy, and every later row to exact attention.
        expected = reference.exact(q[None], k, v)[0]
        for setting, row in zip(settings, rows, strict=True):
            try:
                if gpu and seed == 0:  # The first launch loads the kernels, whose code is not the op's memory.
                    measure(device, setting, problem, values, gpu=gpu)
                measured = measure(device, setting, problem, values, gpu=gpu)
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
