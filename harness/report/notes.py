"""The lines around a report's tables: the conditions, and what limits the figures."""

import statistics
from collections.abc import Sequence

from harness.check.pool import CheckResult
from harness.execute.conditions import Conditions
from harness.measure.result import Check, Result
from harness.report.analysis import findings

NO_GPU = "No GPU: this ran on the CPU. No CUDA patch was exercised, and there is no verdict on any."


def machine(setup: Conditions) -> list[str]:
    build = (f"{key} {value[:12] if value.isalnum() else value}" for key, value in setup.build.items())
    return [f"{setup.gpu}, driver {setup.driver}" if setup.gpu else "Measured on the CPU", f"Build: {', '.join(build)}"]


def count(checks: Sequence[Check | CheckResult]) -> str:
    passed = [check for check in checks if check.passed]
    return f"Checks: {len(passed)} of {len(checks)} passed, {sum(check.cases for check in passed):,} cases"


def conditions(result: Result) -> list[str]:
    lines = [*machine(result.conditions), f"Off in the legacy arm: {', '.join(result.flipped) or 'nothing'}"]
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
        lines.append("The arms were not checked, so no row has a verdict. `harness ab --resume` adds the checks.")
    if not all(row.is_complete() for row in rows):
        lines.append("Some rows lack samples. Repeat the command with --resume to add them.")
    if result.conditions.gpu is None:
        return [*lines, NO_GPU]
    seen = {patch for row in rows for patch in row.patches_seen()}
    if rows and (unseen := [patch for patch, kernels in result.flipped.items() if kernels and patch not in seen]):
        lines.append(f"No row was seen to launch a kernel of: {', '.join(unseen)}. This run says nothing about them.")
    if any(row.verdict() == "too noisy" for row in rows):
        lines.append("Some rows are too noisy. Repeat the command with --resume and a larger --samples.")
    if any(run.gpu.processes for run in result.runs):
        lines.append("Other processes were using the GPU. Stop them for steadier figures.")
    if (cards := len({run.gpu.uuid for run in result.runs})) > 1:
        lines.append(f"The runs used {cards} cards of this model.")
    return lines
