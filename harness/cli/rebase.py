"""`harness rebase`."""

from typing import Annotated

import typer
from tabulate import tabulate

from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.source import rebase as rebasing


def rebase(
    upstream: Annotated[
        str | None,
        typer.Option(metavar="PATH_OR_URL", help="A clone or URL of llama.cpp, or llama-cpp-python==VERSION."),
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="REF", help="The new pin. The default is upstream's HEAD.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report on each patch, and change nothing.")] = False,
    resume: Annotated[bool, typer.Option("--continue", help="Go on after resolving a conflict.")] = False,
    abort: Annotated[bool, typer.Option("--abort", help="Give the rebase up.")] = False,
) -> None:
    """Move the patches to another upstream commit, and print what became of each."""
    if [bool(upstream), resume, abort].count(True) != 1 or ((to or dry_run) and not upstream):
        raise UserError("pass --upstream PATH_OR_URL (with --to or --dry-run if wanted), or --continue, or --abort.")
    if abort:
        rebasing.abort()
        note("gave the rebase up. The pin and the patches are as they were.")
        return
    report = (rebasing.preview if dry_run else rebasing.start)(upstream, to) if upstream else rebasing.resume()
    rows = [(each.patch.name, each.status, ", ".join(each.detail)) for each in report.outcomes]
    if rows:
        print(tabulate(rows, tablefmt="plain", disable_numparse=True), flush=True)
    if any(each.failed for each in report.outcomes):
        raise CheckFailed(report.advice)
    note(report.advice)


def register(app: typer.Typer) -> None:
    """Add the command to `app`."""
    app.command()(rebase)
