"""The parts of an evidence pack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from harness.check.pool import CheckResult
from harness.measure.result import Check
from harness.report import checks as check_tables
from harness.report.tables import Table


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    MISSING = "missing"
    REVIEW = "to review"
    NOT_NEEDED = "not needed"


@dataclass(frozen=True)
class Section:
    """`summary` is one line. For missing evidence it says how to get it."""

    title: str
    status: Status
    summary: str
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def of_checks(title: str, checks: Sequence[Check | CheckResult], remedy: str, *, complete: bool = True) -> Section:
    """With no checks, or not all, it is missing unless one failed."""
    tables = [check_tables.table(title, checks)] if checks else []
    if failed := [check for check in checks if not check.passed]:
        return Section(title, Status.FAILED, f"{len(failed)} of {len(checks)} checks failed", tables)
    if not checks or not complete:
        return Section(title, Status.MISSING, remedy, tables)
    return Section(title, Status.PASSED, f"{len(checks)} checks, {sum(c.cases for c in checks):,} cases", tables)
