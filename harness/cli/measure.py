"""`harness ab` and `harness profile`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from harness import paths
from harness.build import builds, gpu
from harness.cli.report import Format, show
from harness.console import note
from harness.errors import UserError
from harness.measure import ab, arms, plan, profile, result, server
from harness.measure.model_source import ModelSource
from harness.measure.programs import Programs
from harness.report import checks as check_files
from harness.report import profile as profile_tables
from harness.report import text
from harness.source import series

RESULTS = Path("results")

Only = Annotated[list[str] | None, typer.Option(metavar="PATCH", help="Flip this patch's toggle alone. Repeatable.")]
Timeout = Annotated[float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="When to stop a process that hangs.")]
_MODEL = typer.Option("--model", "-m", metavar="MODEL", help="A GGUF file, or a shape such as 9b-folded.")


def dated(name: str, suffix: str = "") -> Path:
    """The default place of a run's output."""
    return RESULTS / f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}{suffix}"


def ab_command(
    legacy: Annotated[bool, typer.Option("--legacy", help="Compare with the pin's paths in the same binary.")] = False,
    only: Only = None,
    base: Annotated[bool, typer.Option("--base", help="Also time the separately built stock pin.")] = False,
    shares: Annotated[bool, typer.Option("--shares", help="Also turn the patches on one after the other.")] = False,
    suite: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A suite of bench/. Repeatable.")] = None,
    model: Annotated[str | None, _MODEL] = None,
    rows: Annotated[str | None, typer.Option(metavar="REGEX", help="Run only the rows whose names match.")] = None,
    samples: Annotated[int | None, typer.Option(min=2, help="Processes for each row and arm.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The result file, if not in results/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Add to that file, or to the newest in results/.")] = False,
    unchecked: Annotated[bool, typer.Option("--unchecked", help="Skip the checks, and give no verdicts.")] = False,
    checks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the checks from this file of `harness check -o`.")
    ] = None,
    timeout: Timeout = 300,
) -> None:
    """Check, trace and time the patched and the legacy arm, write a result file and print its report."""
    if not legacy:
        raise UserError("say what to compare the patches with: `harness ab --legacy`.")
    if shares and only:
        raise UserError("--shares turns on every patch in turn, and --only flips some. Pass one of them.")
    if checks and unchecked:
        raise UserError("--checks names checks, and --unchecked goes without. Pass one of them.")
    checked = check_files.load(checks) if checks else None
    patches, card = series.load(), gpu.detect()
    only = _toggled(patches, only)
    selection = plan.Selection(suite or [], only, ModelSource.parse(model) if model else None, rows, samples)
    jobs = plan.jobs(selection, patches, gpu=card is not None)
    path = _result_path(output, resume)
    earlier = result.load(path) if resume else None
    with paths.cache_lock():
        build, stock = _build(jobs, base=False), _build(jobs, base=True) if base else None
        lineup = plan.line_up(build, stock, patches, only=only, shares=shares, jobs=jobs)
        outcome = ab.new_result(lineup, patches, card, only)
        if checked:
            outcome.checks = checked.standing_in_for(outcome.conditions)
        if earlier:
            earlier.absorb(outcome)
            outcome = earlier
        try:
            ab.Experiment(outcome, path, lineup, patches, timeout).run(jobs, check=not unchecked)
        except KeyboardInterrupt:
            note(f"the finished samples are in {path}; --resume adds the rest to them")
            raise
    note(f"wrote {path}")
    show(outcome, Format.TABLE)


def _toggled(patches: series.Series, only: list[str] | None) -> list[str]:
    for patch in only or []:
        arms.toggle_of(patches, patch)
    return only or []


def _build(jobs: list[plan.Job], *, base: bool) -> builds.Build:
    if not plan.needs_server(jobs):
        return builds.ensure(base=base)
    build = builds.ensure(base=base, server=True)
    if not (build.bin / server.PROGRAM).is_file():
        raise UserError(f"this bundle carries no {server.PROGRAM}. Run `harness build`, then pack it again.")
    return build


def _result_path(output: Path | None, resume: bool) -> Path:
    if resume:
        newest = output or max(RESULTS.glob("ab-*.json"), default=None)
        if newest is None:
            raise UserError(f"there is no result in {RESULTS}/ to resume. Name one with -o.")
        return newest
    path = output or dated("ab", ".json")
    if path.exists():
        raise UserError(f"{path} exists. Pass --resume to add to it, or name another file with -o.")
    return path


def profile_command(
    model: Annotated[str, _MODEL] = "9b-folded",
    only: Only = None,
    instances: Annotated[bool, typer.Option("--instances", help="Keep template instances and grids apart.")] = False,
    timeline: Annotated[bool, typer.Option("--timeline", help="Also list one patched step's launches.")] = False,
    timeout: Timeout = 300,
) -> None:
    """Show each kernel's launches and share of a decode step, in the legacy and the patched arm."""
    patches, source = series.load(), ModelSource.parse(model)
    only = _toggled(patches, only)
    card = gpu.detect()
    if card is None:
        raise UserError("a profile needs an NVIDIA GPU, and none is visible. `harness doctor` shows what is missing.")
    with paths.cache_lock():
        build, file = builds.ensure(), source.fetch()
        print(f"{source.name}{' (random weights)' if file.random_weights else ''} on {card.name}")
        for arm in (arms.legacy(build, patches, *only), arms.patched(build)):
            note(f"tracing the {arm.name} arm")
            steps = profile.decode_steps(Programs(arm, timeout), file.path, dependent_launch=False)
            print(f"\n{text.plain_table(profile_tables.kernels(arm.name, steps, instances=instances))}")
        if timeline:
            steps = profile.decode_steps(Programs(arms.patched(build), timeout), file.path, dependent_launch=True)
            print(f"\n{text.plain_table(profile_tables.timeline(arms.PATCHED, steps))}")


def register(app: typer.Typer) -> None:
    """Add the `ab` and `profile` commands."""
    app.command("ab")(ab_command)
    app.command("profile")(profile_command)
