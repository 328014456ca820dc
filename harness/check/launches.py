"""Which patches a command really uses. A fallback computes the same values, so only a trace can tell."""

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS
from harness.execute import trace
from harness.execute.arms import Arm
from harness.source.series import Series


def patches_launched(command: process.Command, arm: Arm, series: Series) -> set[str]:
    """The names of the patches that have a kernel among the command's launches."""
    names = {launch.name for launch in trace.kernels(command, arm, env=FEW_THREADS, timeout=TIMEOUT_SECONDS)}
    return {patch.name for patch in series.patches if any(part in name for part in patch.kernels for name in names)}
