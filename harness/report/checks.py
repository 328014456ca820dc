"""The report of a file that `harness check -o` wrote."""

from collections.abc import Sequence

from harness.check.pool import CheckResult
from harness.check.result import CheckFile
from harness.measure.result import Check
from harness.report import analysis, notes
from harness.report.tables import Table
from harness.report.text import Report


def table(title: str, checks: Sequence[Check | CheckResult]) -> Table:
    rows = [[c.name, c.arm, "passed" if c.passed else "FAILED", f"{c.cases:,}", c.detail] for c in checks]
    return Table(title, ["Check", "Arm", "Result", "Cases", "Detail"], rows)


def report(file: CheckFile) -> Report:
    weights = f"The models have random weights{'' if file.random_weights else ', but for those of the `kl` rows'}."
    return Report(
        notes.machine(file.conditions),
        [table("Checks", file.checks)] if file.checks else [],
        [weights if file.conditions.gpu else notes.NO_GPU],
        analysis.failed_checks(file.checks),
    )
