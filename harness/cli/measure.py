"""`harness ab` and `harness profile`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from harness.errors import UserError
from harness.measure import ab, command, suites
from harness.measure.model_source import ModelSource
from harness.report import profile
from harness.report.command import show

Only = Annotated[list[str] | None, typer.Option(metavar="PATCH", help="Flip this patch's toggle alone. Repeatable.")]


def _number(value: float) -> float:
    if math.isnan(value):
        raise typer.BadParameter("it is not a number.")
    return value


Timeout = Annotated[
    float,
    typer.Option(min=0.1, max=1e6, callback=_number, metavar="SECONDS", help="When to stop a process that hangs."),
]
_MODEL = "A GGUF file, or a shape such as llama-8b-q4_k_m."


def ab_command(
    legacy: Annotated[bool, typer.Option("--legacy", help="Compare with the pin's paths in the same binary.")] = False,
    only: Only = None,
    base: Annotated[bool, typer.Option("--base", help="Also time the separately built stock pin.")] = False,
    shares: Annotated[bool, typer.Option("--shares", help="Also turn the patches on one after the other.")] = False,
    suite: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A suite of bench/. Repeatable.")] = None,
    changed: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also run the suites of the patches whose paths it lists, one a line."),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", metavar="MODEL", help=f"{_MODEL} Repeatable.")
    ] = None,
    rows: Annotated[str | None, typer.Option(metavar="REGEX", help="Run only the rows whose names match.")] = None,
    samples: Annotated[
        int | None, typer.Option(min=2, max=suites.MAX_SAMPLES, help="Processes for each row and arm.")
    ] = None,
    max_samples: Annotated[
        int, typer.Option(min=2, max=suites.MAX_SAMPLES, help="A doubtful row is sampled again, up to so many.")
    ] = ab.MAX_SAMPLES,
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
    choice = command.Choice(only or [], base, shares, suite or [], model or [], rows, samples, changed)
    outcome, path = command.run(choice, command.Options(output, resume, unchecked, checks, max_samples, timeout))
    show(outcome, path=path)


def profile_command(
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help=_MODEL)] = "9b-folded",
    only: Only = None,
    instances: Annotated[bool, typer.Option("--instances", help="Keep template instances and grids apart.")] = False,
    timeline: Annotated[bool, typer.Option("--timeline", help="Also list one patched step's launches.")] = False,
    timeout: Timeout = 300,
) -> None:
    """Show each kernel's launches and share of a decode step, in the legacy and the patched arm."""
    source = ModelSource.parse(model)
    profile.show(source, only or [], instances=instances, with_timeline=timeline, timeout=timeout)


def register(app: typer.Typer) -> None:
    """Add the `ab` and `profile` commands."""
    app.command("ab")(ab_command)
    app.command("profile")(profile_command)
