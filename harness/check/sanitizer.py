"""compute-sanitizer over the series' own kernels, on the small cases of each patch.

A warning is a failure, and so is a patch whose small cases launch none of its kernels. ggml hands out tensors from
large buffers, so memcheck sees only accesses that leave a buffer. The sentinels of test-backend-ops catch writes just
past a tensor.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

from harness import process
from harness.build import toolkit
from harness.check import backend_ops
from harness.check.launches import patches_launched
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.execute.arms import Arm
from harness.source.series import Patch, Selection, Series

TOOLS = ("memcheck", "racecheck")
SMALL_CASES = "small=1"

_PREFIX = "========="
_CLEAN = re.compile(r"(ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards)")


def find() -> Path:
    """The sanitizer's program."""
    return toolkit.sanitizer()


def instrumented(series: Series) -> tuple[str, ...]:
    """Parts of the names of the kernels that the tools look at."""
    return tuple(name for patch in series.patches for name in (*patch.kernels, *patch.shared_kernels))


def add(pool: Pool, program: Path, series: Series, patches: Sequence[Patch], arm: Arm) -> None:
    """Add each tool for each patch with kernels and cases, and a trace to show that the tools had those to look at."""
    filters = [word for name in instrumented(series) for word in ("--kernel-name", f"kns={name}")]
    for patch in patches:
        if not (patch.kernels and patch.ops):
            continue
        cases = backend_ops.command(arm, Selection(",".join(patch.ops), SMALL_CASES))
        for tool in TOOLS:
            # Failed CUDA calls are left to ggml, which makes some on purpose and checks the rest.
            options = ["--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no", "--print-limit", "10"]
            pool.check(f"{tool} {patch.name}", arm.name, partial(_run, [program, *options, *filters, *cases], arm))
        pool.check(f"sanitized kernels {patch.name}", arm.name, partial(_trace, cases, arm, series, patch))


def judge(completed: CompletedProcess[str]) -> Outcome:
    """The outcome of `test-backend-ops` under a tool. The tool has to say that it found nothing."""
    outcome = backend_ops.judge(completed)
    report = [line.partition(_PREFIX)[2].strip() for line in completed.stdout.splitlines() if _PREFIX in line]
    if any(map(_CLEAN.match, report)):
        return outcome
    findings = [line for line in report if line and line != "COMPUTE-SANITIZER"]
    return Outcome(outcome.cases, [*(findings or ["compute-sanitizer printed no summary"]), *outcome.problems])


def _run(command: process.Command, arm: Arm) -> Outcome:
    return judge(process.run(command, env=arm.env(**FEW_THREADS), timeout=TIMEOUT_SECONDS))


def _trace(command: process.Command, arm: Arm, series: Series, patch: Patch) -> Outcome:
    launched = patch.name in patches_launched(command, arm, series)
    return Outcome(1, [] if launched else [f"no case with {SMALL_CASES} launches {' or '.join(patch.kernels)}"])
