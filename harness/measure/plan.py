"""From the options of `harness ab` to the arms, and to the processes that each arm runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.build.builds import Build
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
    """`changed` holds paths of the repository, whose patches' suites run too."""

    suites: list[str] = field(default_factory=list)
    only: list[str] = field(default_factory=list)
    models: list[ModelSource] = field(default_factory=list)
    rows: str | None = None
    samples: int | None = None
    changed: list[str] = field(default_factory=list)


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


def jobs(selection: Selection, series: Series) -> list[Job]:
    """The selected rows, each once, grouped into processes."""
    try:
        pattern = re.compile(selection.rows or "")
    except re.error as error:
        raise UserError(f"--rows {selection.rows!r} is not a regular expression: {error}.") from None
    grouped: dict[object, Job] = {}
    seen: set[str] = set()
    for suite in _suites(selection, series):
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


def on_the_cpu(selection: Selection, series: Series) -> tuple[list[Job], list[Job]]:
    """The jobs of the small suite that a CPU runs, and those of the chosen suites, which need a GPU."""
    small = jobs(replace(selection, suites=[CPU_SUITE], changed=[]), series)
    chosen = jobs(replace(selection, rows=None), series) if selection.suites or selection.only else []
    return small, [job for job in chosen if job.suite != CPU_SUITE]


def _process_of(row: OpRow | ModelRow) -> object:
    """Equal for the rows that one process can measure."""
    return None if isinstance(row, OpRow) else (row.model, _alone(row), row.test.context)


def _alone(row: ModelRow) -> suites.Test | str | None:
    """What a row cannot share with others of its model: a server's flags, or the whole test."""
    if row.test.serving and row.test.serving.flags is not None:
        return row.test.serving.flags
    return row.test if row.test.serving or row.test.stepped else None


def needs_server(jobs: list[Job]) -> bool:
    return any(row.test.serving for job in jobs for row in job.tests)


def _suites(selection: Selection, series: Series) -> list[Suite]:
    names = selection.suites or [name for patch in selection.only for name in series.get(patch).suites]
    chosen = list(map(suites.load, names)) or [suite for suite in map(suites.load, suites.names()) if suite.default]
    touched = [name for patch in series.touched_by(selection.changed) for name in patch.suites]
    touched += [name for name in suites.names() if f"bench/{name}.toml" in selection.changed]
    return [*chosen, *map(suites.load, dict.fromkeys(touched))]


def _rows(suite: Suite, selection: Selection) -> list[OpRow | ModelRow]:
    """With `-m`, each of the suite's tests runs on those models, and op rows run only in a suite that was named."""
    if not selection.models:
        return suite.rows
    tests = [row for row in suite.rows if isinstance(row, ModelRow)]
    own = [row for row in tests if row.model in selection.models]
    # Which kernels another model needs is unknown, so only those that must be absent are checked.
    borrowed = [replace(row, model=model, expectation=Expectation()) for model in selection.models for row in tests]
    return [*(row for row in suite.rows if isinstance(row, OpRow) and selection.suites), *own, *borrowed]
