"""`harness ab`, from its options to its result."""

from dataclasses import dataclass
from pathlib import Path

from harness import outputs, paths
from harness.build import builds, gpu
from harness.check import result as check_files
from harness.console import note
from harness.errors import UserError
from harness.execute import arms
from harness.measure import ab, plan, result, server
from harness.measure.result import Check, Result
from harness.source import series


@dataclass(frozen=True)
class Options:
    selection: plan.Selection
    base: bool
    shares: bool
    output: Path | None
    resume: bool
    unchecked: bool
    checks: Path | None
    timeout: float

    def __post_init__(self) -> None:
        if self.shares and self.selection.only:
            raise UserError("--shares turns on every patch in turn, and --only flips some. Pass one of them.")
        if self.checks and self.unchecked:
            raise UserError("--checks names checks, and --unchecked goes without. Pass one of them.")


def run(options: Options) -> Result:
    """Bad input is refused before anything is built."""
    checked = check_files.load(options.checks) if options.checks else None
    patches, only = series.load(), options.selection.only
    for patch in only:
        arms.toggle_of(patches, patch)
    jobs = plan.jobs(options.selection, patches, gpu=gpu.detect() is not None)
    path = _result_path(options.output, options.resume)
    earlier = result.load(path) if options.resume else None
    with paths.cache_lock():
        build, stock = _build(jobs, base=False), _build(jobs, base=True) if options.base else None
        lineup = plan.line_up(build, stock, patches, jobs, only=only, shares=options.shares)
        outcome = ab.new_result(lineup, patches, only)
        if checked:
            outcome.checks = list(map(Check.of, checked.standing_in_for(outcome.conditions)))
        if earlier:
            earlier.absorb(outcome)
            outcome = earlier
        try:
            ab.Experiment(outcome, path, lineup, patches, options.timeout).run(jobs, check=not options.unchecked)
        except KeyboardInterrupt:
            note(f"the finished samples are in {path}; --resume adds the rest to them")
            raise
    note(f"wrote {path}")
    return outcome


def _build(jobs: list[plan.Job], *, base: bool) -> builds.Build:
    if not plan.needs_server(jobs):
        return builds.ensure(base=base)
    build = builds.ensure(base=base, server=True)
    if not (build.bin / server.PROGRAM).is_file():
        raise UserError(f"this bundle carries no {server.PROGRAM}. Run `harness build`, then pack it again.")
    return build


def _result_path(output: Path | None, resume: bool) -> Path:
    if not resume:
        remedy = "Pass --resume to add to it, or name another file with -o."
        return outputs.require_new(output or outputs.dated("ab", ".json"), remedy)
    newest = output or max(outputs.RESULTS.glob("ab-*.json"), default=None)
    if newest is None:
        raise UserError(f"there is no result in {outputs.RESULTS}/ to resume. Name one with -o.")
    return newest
