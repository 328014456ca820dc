"""`harness ab`, from its options to its result."""

from dataclasses import dataclass, replace
from pathlib import Path

from harness import outputs, paths
from harness.build import builds, gpu
from harness.check import result as check_files
from harness.console import note
from harness.errors import CheckFailed, UserError, resumable
from harness.execute import arms, server
from harness.measure import ab, model_source, plan, result
from harness.measure.programs import Programs
from harness.measure.result import Check, Result
from harness.source import series


@dataclass(frozen=True)
class Choice:
    """The flags that choose a run's arms and rows."""

    only: list[str]
    base: bool
    shares: bool
    suite: list[str]
    model: list[str]
    rows: str | None
    samples: int | None
    changed: Path | None

    def flags(self) -> list[str]:
        """As they are typed."""
        words = []
        for name, value in vars(self).items():
            for each in filter(None, value if isinstance(value, list) else [value]):
                words.append(f"--{name}" if each is True else f"--{name}={each}")
        return words

    def selection(self) -> plan.Selection:
        if self.shares and self.only:
            raise UserError("--shares turns on every patch in turn, and --only flips some. Pass one of them.")
        changed = self.changed.read_text(encoding="utf-8-sig").splitlines() if self.changed else []
        return plan.Selection(
            self.suite, self.only, model_source.parse_all(self.model), self.rows, self.samples, changed
        )


@dataclass(frozen=True)
class Options:
    output: Path | None
    resume: bool
    unchecked: bool
    checks: Path | None
    max_samples: int
    timeout: float


def run(choice: Choice, options: Options) -> tuple[Result, Path]:
    """Bad input is refused before anything is built."""
    if options.checks and options.unchecked:
        raise UserError("--checks names checks, and --unchecked goes without. Pass one of them.")
    checked = check_files.load(options.checks) if options.checks else None
    patches, selection = series.load(), choice.selection()
    for patch in choice.only:
        arms.toggle_of(patches, patch)
    jobs, untimed = (plan.jobs(selection, patches), []) if gpu.detect() else plan.on_the_cpu(selection, patches)
    path = _result_path(options.output, options.resume)
    earlier = result.load(path) if options.resume else None
    with paths.cache_lock():
        build, stock = _build(jobs, base=False), _build(jobs, base=True) if choice.base else None
        _require_graphs([*jobs, *untimed], build, options.timeout)
        if not build.cuda:
            _say_what_cannot_run(untimed)
        lineup = plan.line_up(build, stock, patches, jobs, only=choice.only, shares=choice.shares)
        outcome = ab.new_result(lineup, patches, choice.only, choice.flags())
        if checked:
            outcome.checks = list(map(Check.of, checked.standing_in_for(outcome.conditions)))
        if earlier:
            earlier.absorb(outcome)
            outcome = earlier
        with resumable(path):
            experiment = ab.Experiment(outcome, path, lineup, patches, options.timeout)
            experiment.run(jobs, check=not options.unchecked, max_samples=options.max_samples)
    note(f"wrote {path}")
    return outcome, path


def _build(jobs: list[plan.Job], *, base: bool) -> builds.Build:
    if not plan.needs_server(jobs):
        return builds.ensure(base=base)
    build = builds.ensure(base=base, server=True)
    if not (build.bin / server.PROGRAM).is_file():
        raise UserError(f"this bundle carries no {server.PROGRAM}. Run `harness build`, then pack it again.")
    return build


def _require_graphs(jobs: list[plan.Job], build: builds.Build, timeout: float) -> None:
    """A graph that ggml cannot even build is a fault of its suite, not of a kernel."""
    if cases := [row.case for job in jobs for row in job.ops]:
        try:
            Programs(arms.patched(replace(build, cuda=False)), timeout).time_ops(cases, mode="build")
        except CheckFailed as error:
            raise UserError(f"a row's graph is not valid: {error}\nMend it in bench/.") from None


def _say_what_cannot_run(jobs: list[plan.Job]) -> None:
    for suite in dict.fromkeys(job.suite for job in jobs):
        rows = sum(len(job.rows) for job in jobs if job.suite == suite)
        note(f"the suite {suite!r} is valid, but its {rows} rows need a GPU, and are not timed")
    note(f"no GPU: running the suite {plan.CPU_SUITE!r} on the CPU")


def _result_path(output: Path | None, resume: bool) -> Path:
    if not resume:
        remedy = "Pass --resume to add to it, or name another file with -o."
        return outputs.require_new(output or outputs.dated("ab", ".json"), remedy)
    newest = output or max(outputs.RESULTS.glob("ab-*.json"), default=None)
    if newest is None:
        raise UserError(f"there is no result in {outputs.RESULTS}/ to resume. Name one with -o.")
    return newest
