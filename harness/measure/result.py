"""The result file: every sample, and the conditions under which it was taken."""

import statistics
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Self

from harness.check.pool import CheckResult
from harness.errors import UserError
from harness.execute import trace
from harness.execute.arms import LEGACY, PATCHED
from harness.execute.conditions import Conditions
from harness.measure.monitor import Snapshot
from harness.result_file import read, require_measurements, write
from harness.source import series

FORMAT = 2

# The separately built pin, and the arm that it must match when `--only` leaves patches on in the legacy arm.
STOCK = "stock"
ALL_LEGACY = "all legacy"


@dataclass
class ArmRecord:
    toggles: dict[str, str]
    build: dict[str, str]


@dataclass
class Run:
    """One invocation. The limits are a device copy, in bytes read and written a second, and an empty launch.

    `flags` are those that chose its arms and rows.
    """

    started: str
    gpu: Snapshot
    copy_bandwidth: float | None = None
    launch_ns: float | None = None
    limits_error: str | None = None
    phase_seconds: dict[str, float] = field(default_factory=dict)
    flags: list[str] | None = None

    def __post_init__(self) -> None:
        require_measurements([limit for limit in (self.copy_bandwidth, self.launch_ns) if limit is not None])


@dataclass
class Check:
    name: str
    arm: str
    passed: bool
    cases: int
    detail: str

    @classmethod
    def of(cls, outcome: CheckResult) -> Self:
        return cls(outcome.name, outcome.arm, outcome.passed, outcome.cases, outcome.detail)


@dataclass
class Sample:
    """One process: nanoseconds a token or an op in each repetition. `run` indexes the file's runs.

    Clients that stream also have the median time to their first token, and the 99th percentile between two.
    """

    run: int
    ns: list[float]
    peak_memory: int | None = None
    sm_clock: int | None = None
    first_token_ns: float | None = None
    gap_ns: float | None = None

    def __post_init__(self) -> None:
        if not self.ns:
            raise ValueError("a sample holds no time")
        require_measurements(self.ns)


@dataclass
class Model:
    """`types` are those of its matrices. A user's file has a `sha256`."""

    name: str
    test: str
    random_weights: bool
    architecture: str | None = None
    types: list[str] = field(default_factory=list)
    sha256: str | None = None


@dataclass
class Row:
    """`definition` is a hash of what was run. `samples` and `kernels` are keyed by arm."""

    name: str
    suite: str
    definition: str
    wanted: int
    model: Model | None = None
    bytes: int | None = None
    torch_ns: float | None = None
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    kernels: dict[str, dict[str, int]] = field(default_factory=dict)
    unproven: dict[str, list[str]] = field(default_factory=dict)
    error: str | None = None

    def times(self, arm: str) -> list[float]:
        """Nanoseconds a token or an op in each of an arm's processes."""
        return [statistics.median(sample.ns) for sample in self.samples.get(arm, [])]

    def is_defined_as(self, other: "Row") -> bool:
        files = {row.model.sha256 for row in (self, other) if row.model} - {None}
        return self.definition == other.definition and len(files) < 2


@dataclass
class Result:
    """`flipped` holds the kernels of each patch that is off in the legacy arm. `steps` lists arms in series order."""

    format: int
    conditions: Conditions
    flipped: dict[str, list[str]]
    steps: list[str] = field(default_factory=list)
    arms: dict[str, ArmRecord] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def row(self, name: str) -> Row | None:
        return next((row for row in self.rows if row.name == name), None)

    def save(self, path: Path) -> None:
        write(path, asdict(self))

    def absorb(self, other: "Result") -> None:
        """Add the runs and samples of another result from the same GPU model and build."""
        for key in fields(Conditions):
            ours, theirs = getattr(self.conditions, key.name), getattr(other.conditions, key.name)
            if ours != theirs:
                raise _incompatible(f"they differ in {key.name}: {_difference(ours, theirs)}")
        if {run.started for run in self.runs} & {run.started for run in other.runs}:
            raise UserError("these results hold the same run, whose samples would count twice. Give each run once.")
        for name, arm in other.arms.items():
            if self.arms.setdefault(name, arm) != arm:
                raise _incompatible(f"their {name} arms differ")
        for row in other.rows:
            self.include(row)
        self.steps = self.steps or other.steps
        self.runs += other.runs
        self.checks += [check for check in other.checks if check not in self.checks]

    def include(self, theirs: Row) -> Row:
        """Add a row, or join it to the one of that name. Its samples belong to runs that are yet to be added."""
        row = self.row(theirs.name)
        if row is None:
            self.rows.append(row := replace(theirs, samples={}))
        if not row.is_defined_as(theirs):
            raise _incompatible(f"the row {row.name!r} has another definition or model file in each")
        for arm, samples in theirs.samples.items():
            row.samples.setdefault(arm, []).extend(replace(s, run=s.run + len(self.runs)) for s in samples)
        row.wanted = max(row.wanted, theirs.wanted)
        row.bytes = row.bytes or theirs.bytes
        row.torch_ns = row.torch_ns or theirs.torch_ns
        row.kernels = theirs.kernels | row.kernels
        row.unproven = theirs.unproven | row.unproven
        row.error = row.error or theirs.error
        return row


def load(path: Path) -> Result:
    result = read(path, Result, None, FORMAT, "harness ab", [_add_patches_without_toggle])
    samples = (sample for row in result.rows for samples in row.samples.values() for sample in samples)
    if any(sample.run not in range(len(result.runs)) for sample in samples):
        raise UserError(f"{path} is damaged: a sample belongs to no run. Run `harness ab` again.")
    return result


def _add_patches_without_toggle(result: Result) -> None:
    """Format 1 left those out of `flipped`. Its traces show which of them another patch's toggle turned off."""
    launched = {arm: {name for row in result.rows for name in row.kernels.get(arm, ())} for arm in (LEGACY, PATCHED)}
    for patch in series.load(drafts="").patches:
        legacy, patched = (any(trace.ran(kernel, names) for kernel in patch.kernels) for names in launched.values())
        if patched and not legacy and not patch.toggle:
            result.flipped[patch.name] = list(patch.kernels)


def _difference(ours: object, theirs: object) -> str:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        key = min(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        return f"{key} is {ours.get(key)} and {theirs.get(key)}"
    return f"{ours} and {theirs}"


def _incompatible(reason: str) -> UserError:
    return UserError(f"these runs cannot be joined, because {reason}. Keep them in separate files.")
