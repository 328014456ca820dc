"""Where the GPU's time goes in one decode step."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from harness.execute import trace
from harness.execute.trace import Launch
from harness.measure.programs import WARM_UP_STEPS, Programs
from harness.measure.suites import Test

STEPS = 16


@dataclass(frozen=True)
class KernelUse:
    """Launches and nanoseconds a token."""

    name: str
    launches: float
    ns: float


def decode_steps(programs: Programs, model: Path, *, dependent_launch: bool) -> list[list[Launch]]:
    """The launches of each step after load and warm-up. With dependent launch, a kernel's time includes its wait."""
    env = {} if dependent_launch else {"GGML_CUDA_PDL": "0"}
    launches = programs.trace_model(model, Test.parse(f"tg{STEPS}"), WARM_UP_STEPS + STEPS, env)
    return trace.last_steps(launches, STEPS)


def summarize(steps: list[list[Launch]], *, instances: bool) -> list[KernelUse]:
    """Each kernel's use, the largest first. `instances` keeps template instances and grids apart."""
    durations = defaultdict(list)
    for step in steps:
        for launch in step:
            durations[f"{launch.instance} {geometry(launch)}" if instances else launch.name].append(launch.duration)
    uses = [KernelUse(name, len(ns) / len(steps), sum(ns) / len(steps)) for name, ns in durations.items()]
    return sorted(uses, key=lambda use: -use.ns)


def geometry(launch: Launch) -> str:
    return f"{'x'.join(map(str, launch.grid))} of {launch.block}" if launch.is_kernel else f"{launch.bytes} bytes"


def span(step: list[Launch]) -> int:
    """Nanoseconds from a step's first kernel to the end of its last."""
    kernels = [launch for launch in step if launch.is_kernel]
    return max(kernel.end for kernel in kernels) - kernels[0].start
