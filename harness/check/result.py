"""The file that `harness check -o` writes."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from harness import outputs
from harness.check.pool import CheckResult
from harness.errors import UserError
from harness.execute.conditions import Conditions
from harness.result_file import read, write

KIND = "check"
FORMAT = 1


@dataclass
class CheckFile:
    """The error of the patched logits may be `allowance` times that of the pin's."""

    kind: str
    format: int
    conditions: Conditions
    random_weights: bool
    allowance: float
    seconds: float
    checks: list[CheckResult]

    def save(self, path: Path) -> None:
        write(path, asdict(self))

    def standing_in_for(self, wanted: Conditions) -> list[CheckResult]:
        """These checks for an A/B, which must have their conditions. The whole series' serve for any patch."""
        for name in (field.name for field in fields(Conditions)):
            ours = getattr(self.conditions, name)
            if ours != getattr(wanted, name) and (name, ours) != ("only", None):
                raise UserError(f"the file of --checks differs from this run in its {name}. Run `harness check` again.")
        return self.checks


def load(path: Path) -> CheckFile:
    return read(path, CheckFile, KIND, FORMAT, "harness check")


def require_replaceable(path: Path, gpu: str | None, only: str | None) -> None:
    """Refuse to write over anything but an earlier check of the same patches on the same model of GPU."""

    def is_own(existing: Path) -> bool:
        earlier = load(existing).conditions
        return (earlier.gpu, earlier.only) == (gpu, only)

    outputs.require_replaceable(path, is_own, f"a check of {only or 'the whole series'} on the {gpu or 'CPU'}")
