"""The GPU's state around and during a sample, from NVML. What a GPU does not report is left out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import pynvml

from harness.build.gpu import nvml_device

_POLL_SECONDS = 0.025


@dataclass
class Snapshot:
    """Memory is in bytes and clocks are in MHz. `processes` are the ids of those that use the GPU."""

    uuid: str | None = None
    free_memory: int | None = None
    exclusive: bool = False
    processes: list[int] | None = None
    clocks: dict[str, int] = field(default_factory=dict)


@dataclass
class Peaks:
    """The most memory in use above the idle level, and the SM clock at that time."""

    memory: int | None = None
    sm_clock: int | None = None


def snapshot() -> Snapshot:
    state = Snapshot()
    with suppress(pynvml.NVMLError), nvml_device() as gpu:
        state.uuid = pynvml.nvmlDeviceGetUUID(gpu)
        with suppress(pynvml.NVMLError):
            state.free_memory = pynvml.nvmlDeviceGetMemoryInfo(gpu).free
        with suppress(pynvml.NVMLError):
            state.exclusive = pynvml.nvmlDeviceGetComputeMode(gpu) != pynvml.NVML_COMPUTEMODE_DEFAULT
        with suppress(pynvml.NVMLError):
            state.processes = [other.pid for other in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
        for name, clock in (("sm", pynvml.NVML_CLOCK_SM), ("memory", pynvml.NVML_CLOCK_MEM)):
            with suppress(pynvml.NVMLError):
                state.clocks[name] = pynvml.nvmlDeviceGetClockInfo(gpu, clock)
                state.clocks[f"max_{name}"] = pynvml.nvmlDeviceGetMaxClockInfo(gpu, clock)
    return state


@contextmanager
def watch() -> Iterator[Peaks]:
    """Poll the device while the block runs. Figures for one process are not available in every container."""
    peaks, ready, done = Peaks(), threading.Event(), threading.Event()

    def poll() -> None:
        try:
            with suppress(pynvml.NVMLError), nvml_device() as gpu:
                idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
                ready.set()
                while not done.wait(_POLL_SECONDS):
                    used = pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle
                    if used > (peaks.memory or 0):
                        peaks.memory = used
                        with suppress(pynvml.NVMLError):
                            peaks.sm_clock = pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM)
        finally:
            ready.set()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        ready.wait()
        yield peaks
    finally:
        done.set()
        thread.join()
