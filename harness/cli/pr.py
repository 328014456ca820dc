"""`harness pr`."""

from pathlib import Path
from typing import Annotated

import typer

from harness import paths
from harness.cli.measure import dated
from harness.errors import CheckFailed, UserError
from harness.measure.model_source import ModelSource
from harness.pr import pack
from harness.pr.fixes import Fix
from harness.pr.sections import Status
from harness.report import text
from harness.source import series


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
    patches, source = series.load(), ModelSource.parse(model)
    subject = pack.find(patches, name)
    folder = output or dated(f"pr-{subject.name}")
    if folder.exists():
        raise UserError(f"{folder} exists. Name a new folder with -o.")
    with paths.cache_lock():
        if isinstance(subject, Fix):
            made = pack.of_fix(patches, subject, files or [])
        else:
            made = pack.of_patch(patches, subject, files or [], source)
        made.write(folder)
    print(*map(text.plain_table, made.summary()), sep="\n\n")
    print(f"\nThe branch {made.branch.name} is in {made.branch.checkout.path}. Go on with checklist.md in\n{folder}")
    if failed := [section.title for section in made.evidence + made.rules if section.status is Status.FAILED]:
        raise CheckFailed(f"not ready for upstream: {', '.join(failed)}")


def register(app: typer.Typer) -> None:
    """Add the `pr` command."""
    app.command("pr")(pr_command)
