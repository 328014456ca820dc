"""`harness pr`."""

from pathlib import Path
from typing import Annotated

import typer

from harness import outputs
from harness.errors import CheckFailed
from harness.measure.model_source import ModelSource
from harness.pr import pack
from harness.report import text


def pr_command(
    name: Annotated[str, typer.Argument(metavar="PATCH", help="A patch of the series, or a fix of patches/fixes/.")],
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[RESULT.json]...", help="Files of `ab --only PATCH` and `check -o`.")
    ] = None,
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="The model to profile.")] = "9b-folded",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The pack's folder, if not in results/.")
    ] = None,
) -> None:
    """Make a branch and an evidence pack for one pull request to upstream. Nothing is pushed."""
    folder = output or outputs.dated(f"pr-{name.removeprefix('fixes/')}")
    made = pack.make(name, files or [], ModelSource.parse(model), folder)
    print(*map(text.plain_table, made.summary()), sep="\n\n")
    print(f"\nThe branch {made.branch.name} is in {made.branch.checkout.path}. Go on with checklist.md in\n{folder}")
    if failed := made.failed():
        raise CheckFailed(f"not ready for upstream: {', '.join(failed)}")


def register(app: typer.Typer) -> None:
    """Add the `pr` command."""
    app.command("pr")(pr_command)
