"""`harness check`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.check import command


def check_command(
    only: Annotated[str | None, typer.Option(metavar="PATCH", help="Check this patch and its dependents.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the ops, but no whole model.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer on our kernels.")] = False,
    model: Annotated[
        list[Path] | None,
        typer.Option("--model", "-m", metavar="FILE", help="Also compare the arms' KL from the CPU on it. Repeatable."),
    ] = None,
    row: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Run only the rows whose name holds this. Repeatable.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the results as JSON.")] = None,
) -> None:
    """Check that the patched and the legacy paths compute the right values."""
    options = command.Options(only, "quick" if quick else "full", sanitize, model or [], row or [], output)
    command.run(options)


def register(app: typer.Typer) -> None:
    """Add the `check` command."""
    app.command("check")(check_command)
