"""The file that `harness check -o` writes, and its report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from harness import outputs
from harness.check.pool import CheckResult
from harness.errors import UserError
from harness.measure.result import Check, Conditions
from harness.measure.result_file import read, write
from harness.report import analysis, notes
from harness.report.tables import Table
from harness.report.text import Report

KIND = "check"
FORMAT = 1

_MAX_BYTES = 64 << 20


@dataclass
class CheckFile:
    """The logits may differ from the legacy arm's by `allowance` times the pin's own CUDA-to-CPU difference."""

    kind: str
    format: int
    conditions: Conditions
    random_weights: bool
    allowance: float
    seconds: float
    checks: list[CheckResult]

    def save(self, path: Path) -> None:
        write(path, asdict(self))

    def standing_in_for(self, wanted: Conditions) -> list[Check]:
        """These checks as those of an A/B, which must have their conditions. The whole series' serve for any patch."""
        for name in (field.name for field in fields(Conditions)):
            ours = getattr(self.conditions, name)
            if ours != getattr(wanted, name) and (name, ours) != ("only", None):
                raise UserError(f"the file of --checks differs from this run in its {name}. Run `harness check` again.")
        return [Check(c.name, c.arm, c.passed, c.cases, c.detail) for c in self.checks]


def load(path: Path) -> CheckFile:
    return read(path, CheckFile, KIND, FORMAT, "harness check")


def require_replaceable(path: Path, gpu: str | None, only: str | None) -> None:
    """Refuse to write over anything but an earlier check of the same patches on the same model of GPU."""

    def is_own(existing: Path) -> bool:
        if existing.stat().st_size > _MAX_BYTES:
            return False
        earlier = load(existing).conditions
        return (earlier.gpu, earlier.only) == (gpu, only)

    outputs.require_replaceable(path, is_own, f"a check of {only or 'the whole series'} on the {gpu or 'CPU'}")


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
