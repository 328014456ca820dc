"""The result file of `harness eval`: every trial of every setting, failures included.

A trial's error e is the Frobenius norm of its difference from `exact` over that of `exact`, which is itself held to
NumPy, as `torch` is. Trial i draws its inputs with the seed i. On a GPU its time is the median of replays,
preparation included, and its memory all that the run took on the device. On the CPU they are one thread's processor
time, and the operands and the result.
"""

import math
import statistics
from dataclasses import asdict, astuple, dataclass, field
from itertools import groupby
from pathlib import Path

from harness.execute.conditions import Conditions
from harness.result_file import read, require_measurements, write

KIND = "attention-eval"
FORMAT = 2
"""Format 1 has no heads and no masks, and its problems take the defaults."""
EXACT = "exact"
"""The name of the row, and of the version, that is ggml's flash attention with the patches."""
TORCH = "torch"
"""The same for PyTorch's exact attention."""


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
    """What the settings of one ranking are given. `inputs` names a distribution or a capture.

    The mask is a capture's own, or else causal.
    """

    shape: Shape
    queries: int
    type: str
    inputs: str
    heads: int = 1
    kv_heads: int = 1
    masked: bool = False

    def __str__(self) -> str:
        queries = "" if self.queries == self.shape.n else f", {self.queries} of the queries"
        heads = f", {self.heads}/{self.kv_heads} heads" if self.heads > 1 else ""
        return f"{self.shape} {self.type} {self.inputs}{queries}{heads}{', masked' if self.masked else ''}"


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
    def is_exact(self) -> bool:
        return self.version in (EXACT, TORCH)

    @property
    def ns(self) -> float:
        """The median over the trials."""
        return statistics.median(trial.ns for trial in self.trials)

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

    def speedups(self) -> dict[str, list[float]]:
        """For each setting that passes on every problem, its speed over that of the fastest exact row on each."""
        rankings = self.rankings()
        found: dict[str, list[float]] = {}
        for _, rows in rankings:
            passing = list(filter(self.passes, rows))
            exact = [row.ns for row in passing if row.is_exact]
            for row in passing:
                if exact and not row.is_exact:
                    found.setdefault(row.setting, []).append(min(exact) / row.ns)
        return {setting: ratios for setting, ratios in found.items() if len(ratios) == len(rankings)}

    def save(self, path: Path) -> None:
        write(path, asdict(self))


def load(path: Path) -> Result:
    return read(path, Result, KIND, FORMAT, "harness eval")
