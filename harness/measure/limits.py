"""What an op's time stands beside: a device copy, an empty launch, and PyTorch."""

import importlib.util
import statistics

from harness.console import note
from harness.errors import CheckFailed
from harness.measure import suites
from harness.measure.graphs import OpCase
from harness.measure.programs import Programs

_COPY_VALUES_GPU = 1 << 26
_COPY_VALUES_CPU = 1 << 22


def measure(programs: Programs) -> tuple[float, float]:
    """Bytes a second of the quicker of the driver's copy and a kernel's, and nanoseconds of an empty launch."""
    n = _COPY_VALUES_GPU if programs.arm.build.cuda else _COPY_VALUES_CPU
    copy, scale = suites.load_graph("copy"), suites.load_graph("scale")
    *copies, launch = programs.time_ops(
        [
            OpCase("device copy", copy.bind({"n": n}), 2),
            OpCase("copy by a kernel", scale.bind({"n": n}), 2),
            OpCase("empty launch", scale.bind({"n": 1}), suites.MAX_COPIES),
        ]
    )
    return max(1e9 * timing.bytes / statistics.median(timing.ns) for timing in copies), statistics.median(launch.ns)


def pytorch(programs: Programs, cases: list[OpCase]) -> dict[str, float]:
    """Nanoseconds of each case that names an equivalent. Empty where PyTorch is missing or cannot use the GPU."""
    cases = [case for case in cases if case.torch]
    if not cases or not programs.arm.build.cuda or importlib.util.find_spec("torch") is None:
        return {}
    try:
        return {timing.name: statistics.median(timing.ns) for timing in programs.time_ops(cases, "torch_worker")}
    except CheckFailed as error:
        note(f"PyTorch is left out: {error}")
        return {}
