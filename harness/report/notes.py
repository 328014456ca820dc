"""The lines around a report's tables: the conditions, and what limits the figures."""

import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

from harness.check.pool import CheckResult
from harness.execute.arms import PATCHED
from harness.execute.conditions import Conditions
from harness.measure.result import Check, Result
from harness.report.analysis import findings

NO_GPU = "No GPU: this ran on the CPU. No CUDA patch was exercised, and there is no verdict on any."


def build(setup: Conditions) -> str:
    return ", ".join(f"{key} {value[:12] if value.isalnum() else value}" for key, value in sorted(setup.build.items()))


def machine(setup: Conditions) -> list[str]:
    return [f"{setup.gpu}, driver {setup.driver}" if setup.gpu else "Measured on the CPU", f"Build: {build(setup)}"]


def count(checks: Sequence[Check | CheckResult]) -> str:
    passed = [check for check in checks if check.passed]
    return f"Checks: {len(passed)} of {len(checks)} passed, {sum(check.cases for check in passed):,} cases"


def conditions(result: Result) -> list[str]:
    lines = [*machine(result.conditions), f"Off in the legacy arm: {', '.join(sorted(result.flipped)) or 'nothing'}"]
    own = {row.model.name: row.model for row in result.rows if row.model and row.model.sha256}
    lines += [f"{name}: {m.architecture}, {' '.join(m.types)}, SHA-256 {m.sha256:.12}" for name, m in own.items()]
    if result.checks:
        lines.append(count(result.checks))
    limits = [(run.copy_bandwidth, run.launch_ns) for run in result.runs if run.copy_bandwidth and run.launch_ns]
    if limits:
        bandwidth, launch = map(statistics.fmean, zip(*limits, strict=True))
        lines.append(f"Limits: a copy moves {bandwidth / 1e9:,.0f} GB/s, an empty launch takes {launch / 1e3:.2f} us")
    return lines


def caveats(result: Result) -> list[str]:
    rows = findings(result)
    lines = []
    if random := dict.fromkeys(r.model.name for r in result.rows if r.model and r.model.random_weights):
        lines.append(f"Random weights: {', '.join(random)}.")
    if not result.checks:
        lines.append("The arms were not checked, so no row has a verdict.")
    if not all(row.is_complete() for row in rows):
        lines.append("Some rows lack samples.")
    if result.conditions.gpu is None:
        return [*lines, NO_GPU]
    seen = {patch for row in rows for patch in row.patches_seen()}
    if rows and (unseen := sorted(name for name, kernels in result.flipped.items() if kernels and name not in seen)):
        lines.append(f"No row was seen to launch a kernel of: {', '.join(unseen)}. This run says nothing about them.")
    if any(row.verdict() == "too noisy" for row in rows):
        lines.append("Some rows are too noisy for a verdict.")
    if outliers := sum(speedup.outliers for row in rows if (speedup := row.speedup())):
        lines.append(f"Samples left out as outliers: {outliers}. The result file has them.")
    if any(run.gpu.processes for run in result.runs):
        lines.append("Other processes were using the GPU. Stop them for steadier figures.")
    if (cards := len({run.gpu.uuid for run in result.runs})) > 1:
        lines.append(f"The runs used {cards} cards of this model.")
    return lines


def advice(result: Result, path: Path) -> list[str]:
    """The commands that would complete the result in `path`."""
    rows = findings(result)
    lacking = [found.row for found in rows if not result.checks or not found.is_complete()]
    noisy = [] if lacking else [found.row for found in rows if found.verdict() == "too noisy"]
    # A row may have no sample yet, so only the runs behind noisy rows are known.
    numbers = {sample.run for row in noisy for samples in row.samples.values() for sample in samples}
    more = [f"--samples={2 * max(len(row.times(PATCHED)) for row in noisy)}"] if noisy else []
    commands = (
        [
            "harness",
            "ab",
            "--legacy",
            *(flag for flag in run.flags if not (more and flag.startswith("--samples="))),
            *more,
        ]
        for number, run in enumerate(result.runs)
        if run.flags is not None and (lacking or number in numbers)
    )
    what = "what it lacks" if lacking else "samples"
    return list(
        dict.fromkeys(f"To add {what}: {shlex.join([*words, '--resume', '-o', str(path)])}" for words in commands)
    )
