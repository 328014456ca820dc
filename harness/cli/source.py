"""`harness apply`, `harness new`, `harness export` and `harness recover`."""

import time
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.recover import recover
from harness.source import copies, new_patch, series, tree
from harness.source import export as exporting


def apply(
    only: Annotated[
        str | None, typer.Option(metavar="PATCH", help="Apply this patch and its dependencies alone.")
    ] = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="PATH_OR_URL", help="Get the pinned commit from this clone of llama.cpp.")
    ] = None,
) -> None:
    """Make the patched tree, one commit a patch, and print its path."""
    print(tree.apply(series.load(), only=only, upstream=upstream).path)


def new(name: Annotated[str, typer.Argument(help="Such as pad.")]) -> None:
    """Start a patch with a working kernel, its toggle, test cases and suite, and print the files to edit."""
    print(*new_patch.create(name), sep="\n")


def export(
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if the two sides differ.")] = False,
    standalone: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write whole patches for `git am` to this folder instead.")
    ] = None,
) -> None:
    """Write the patched tree's commits back to patches/ and ggml_kernels/."""
    if standalone is not None:
        if check:
            raise UserError("--check and --standalone do not go together. Pass one of them.")
        print(*exporting.standalone(series.load(), standalone), sep="\n")
        return
    drift = exporting.export(series.load(), dry_run=check)
    exported = [*drift.to_write, *drift.to_remove]
    for path in exported + (drift.unapplied if check else []):
        print(path)
    if check and (exported or drift.unapplied):
        remedy = "harness export" if exported else "harness apply"
        raise CheckFailed(f"the repository and the patched tree differ in the files above. Run `{remedy}`.")
    if not exported:
        note("nothing to export")


def recover_command(
    commit: Annotated[str | None, typer.Argument(help="The last commit of the copy to bring back.")] = None,
) -> None:
    """List the copies of your commits to the cache's trees, or bring one back."""
    if commit is not None:
        print(recover(commit))
    elif found := copies.listed():
        rows = [(copy.commit, copy.tree, time.ctime(copy.path.stat().st_mtime), copy.subject) for copy in found]
        print(tabulate(rows, tablefmt="plain", disable_numparse=True))
        note(f"these are in {copies.folder()}. `harness recover COMMIT` brings one back")
    else:
        note(f"there is no copy in {copies.folder()}")


def register(app: typer.Typer) -> None:
    """Add the commands to `app`."""
    app.command()(apply)
    app.command()(new)
    app.command()(export)
    app.command("recover")(recover_command)
