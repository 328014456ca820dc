"""The result file of `harness eval`: every trial of every setting, failures included.

A trial's error e is the Frobenius norm of its difference from `exact` over that of `exact`, which is itself held to
NumPy. Trial i draws its inputs with the seed i. On a GPU its time is the median of replays, summaries included, and its
memory all that the run took on the device. On the CPU they are one thread's processor time, and the operands and the
result.
"""

import math
import statistics
from dataclasses import asdict, astuple, dataclass, field
from itertools import groupby
from pathlib import Path

from harness.execute.conditions import Conditions
from harness.result_file import read, require_measurements, write

KIND = "attention-eval"
FORMAT = 1
EXACT = "exact"
"""The name of the row, and of the version, that is upstream's flash attention."""


@dataclass(frozen=True)
class Shape:
    """n rows of d channels, reduced to n2 of d2. With None, each version takes its default."""

    n: int
    d: int
    n2: int | None = None
    d2: int | None = None

    def __str__(self) -> str:
        return ",".join(str(size) for size in astuple(self) if size is not None)


@dataclass(frozen=True)
class Problem:
    """What the settings of one ranking are given. `inputs` names a distribution or a capture."""

    shape: Shape
    queries: int
    type: str
    inputs: str

    def __str__(self) -> str:
        queries = "" if self.queries == self.shape.n else f", {self.queries} of the queries"
        return f"{self.shape} {self.type} {self.inputs}{queries}"


@dataclass(frozen=True)
class Trial:
    """`error` is the relative Frobenius error, or None if the output was not finite. `memory` is in bytes."""

    seed: int
    error: float | None
    ns: float
    memory: int

    def __post_init__(self) -> None:
        require_measurements([self.ns, self.memory])
        if not 0 <= (self.error or 0) < math.inf:
            raise ValueError("a measurement is out of range")

    @property
    def accuracy(self) -> float:
        return 0.0 if self.error is None else max(0.0, 1 - self.error)

    @property
    def score(self) -> float:
        """1 / ((1 + e) x ms x MB)."""
        return 0.0 if self.error is None else 1 / ((1 + self.error) * self.ns / 1e6 * self.memory / 1e6)


@dataclass
class Row:
    """One setting on one problem. It has no trials if the op or the device `declined` it."""

    problem: Problem
    setting: str
    version: str
    options: dict[str, float] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    declined: str | None = None

    @property
    def name(self) -> str:
        """Unique in a result, and the same in another run."""
        return f"{self.setting}, {self.problem}"

    @property
    def accuracy(self) -> float:
        """The mean over the trials."""
        return statistics.fmean(trial.accuracy for trial in self.trials) if self.trials else 0.0

    @property
    def score(self) -> float:
        """The sum over the trials."""
        return sum(trial.score for trial in self.trials)


@dataclass
class Result:
    """A row passes at a mean accuracy of `threshold`. `captures` says where each captured input came from."""

    kind: str
    format: int
    started: str
    conditions: Conditions
    precheck: bool
    threshold: float
    captures: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def passes(self, row: Row) -> bool:
        return bool(row.trials) and row.accuracy >= self.threshold

    def rankings(self) -> list[tuple[Problem, list[Row]]]:
        """Each problem's rows, best first: those that pass, then those that fail, each by score."""
        return [
            (problem, sorted(rows, key=lambda row: (not self.passes(row), not row.trials, -row.score)))
            for problem, rows in groupby(self.rows, lambda row: row.problem)
        ]

    def save(self, path: Path) -> None:
        write(path, asdict(self))


def load(path: Path) -> Result:
    return read(path, Result, KIND, FORMAT, "harness eval")
