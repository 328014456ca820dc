"""From the options of `harness ab` to the arms, and to the processes that each arm runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.build.builds import Build
from harness.console import note
from harness.errors import UserError
from harness.execute import arms
from harness.execute.arms import Arm
from harness.measure import proof, suites
from harness.measure.model_source import ModelSource
from harness.measure.result import ALL_LEGACY, STOCK
from harness.measure.suites import Expectation, ModelRow, OpRow, Suite
from harness.source.series import Series

CPU_SUITE = "smoke"


@dataclass(frozen=True)
class Selection:
    suites: list[str] = field(default_factory=list)
    only: list[str] = field(default_factory=list)
    model: ModelSource | None = None
    rows: str | None = None
    samples: int | None = None


@dataclass(frozen=True)
class Job:
    """Rows that one process measures: a suite's op rows, or tests of one model."""

    suite: str
    samples: int
    ops: list[OpRow] = field(default_factory=list)
    tests: list[ModelRow] = field(default_factory=list)

    @property
    def rows(self) -> list[OpRow | ModelRow]:
        return [*self.ops, *self.tests]

    @property
    def name(self) -> str:
        return self.tests[0].model.name if self.tests else "op rows"

    def keeping(self, names: set[str]) -> "Job":
        ops, tests = [r for r in self.ops if r.name in names], [r for r in self.tests if r.name in names]
        return replace(self, ops=ops, tests=tests)


@dataclass(frozen=True)
class Lineup:
    """The arms of a run. The `steps` lie between legacy and patched, and time only the rows marked for shares."""

    legacy: Arm
    patched: Arm
    steps: list[Arm] = field(default_factory=list)
    controls: list[Arm] = field(default_factory=list)

    @property
    def all(self) -> list[Arm]:
        return [*self.controls, self.legacy, *self.steps, self.patched]

    def of(self, row: OpRow | ModelRow) -> list[Arm]:
        return [arm for arm in self.all if arm not in self.steps or (isinstance(row, ModelRow) and row.shares)]


def line_up(
    build: Build, stock: Build | None, series: Series, jobs: Sequence[Job], *, only: list[str], shares: bool
) -> Lineup:
    """The steps end where the rows of `jobs` need no more."""
    controls = [Arm(STOCK, stock)] if stock else []
    if stock and only:
        controls.append(replace(arms.legacy(build, series), name=ALL_LEGACY))
    sharing = {job.suite for job in jobs if any(row.shares for row in job.tests)}
    steps = arms.steps(build, series, sharing) if shares else []
    return Lineup(arms.legacy(build, series, *only), arms.patched(build), steps, controls)


def jobs(selection: Selection, series: Series, *, gpu: bool) -> list[Job]:
    """The selected rows, each once, grouped into processes."""
    try:
        pattern = re.compile(selection.rows or "")
    except re.error as error:
        raise UserError(f"--rows {selection.rows!r} is not a regular expression: {error}.") from None
    chosen = _suites(selection, series)
    if not gpu:
        note(f"no GPU: running the suite {CPU_SUITE!r} on the CPU")
        chosen = [suites.load(CPU_SUITE)]
    grouped: dict[object, Job] = {}
    seen: set[str] = set()
    for suite in chosen:
        for row in _rows(suite, selection):
            if row.name not in seen and pattern.search(row.name):
                proof.validate(row.name, row.expectation, series)
                empty = Job(suite.name, selection.samples or suite.samples)
                job = grouped.setdefault((suite.name, _process_of(row)), empty)
                if isinstance(row, OpRow):
                    job.ops.append(row)
                else:
                    job.tests.append(row)
            seen.add(row.name)
    if not grouped:
        raise UserError(f"no row is selected. The chosen suites have: {'; '.join(sorted(seen)) or 'none'}.")
    return list(grouped.values())


def _process_of(row: OpRow | ModelRow) -> object:
    """Equal for the rows that one process can measure."""
    return None if isinstance(row, OpRow) else (row.model, _alone(row), row.test.context)


def _alone(row: ModelRow) -> suites.Test | None:
    return row.test if row.test.serving or row.test.stepped else None


def needs_server(jobs: list[Job]) -> bool:
    return any(row.test.serving for job in jobs for row in job.tests)


def _suites(selection: Selection, series: Series) -> list[Suite]:
    of_patches = [name for patch in selection.only for name in series.get(patch).suites]
    if names := selection.suites or of_patches:
        return [suites.load(name) for name in names]
    return [suite for suite in map(suites.load, suites.names()) if suite.default]


def _rows(suite: Suite, selection: Selection) -> list[OpRow | ModelRow]:
    """With `-m`, each of the suite's tests runs on that model, and op rows run only in a suite that was named."""
    if selection.model is None:
        return suite.rows
    tests = [row for row in suite.rows if isinstance(row, ModelRow)]
    own = [row for row in tests if row.model == selection.model]
    # Which kernels another model needs is unknown, so only those that must be absent are checked.
    borrowed = [replace(row, model=selection.model, expectation=Expectation()) for row in tests]
    return [*(row for row in suite.rows if isinstance(row, OpRow) and selection.suites), *own, *borrowed]
