"""`harness report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.measure import result
from harness.measure.result import Result
from harness.report import analysis, text


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"


_RENDERERS = {Format.TABLE: text.terminal, Format.MARKDOWN: text.markdown, Format.CSV: text.comma_separated}


def show(outcome: Result, format: Format) -> None:
    """Print a result's report, then fail if its run did."""
    print(_RENDERERS[format](outcome), end="", flush=True)
    if failures := analysis.failures(outcome):
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        raise CheckFailed(f"the A/B failed: {failures[0].splitlines()[0]}{more}")


def report_command(
    files: Annotated[list[Path], typer.Argument(metavar="RESULT.json...", help="Several files are merged.")],
    format: Annotated[Format, typer.Option(help="What to print.")] = Format.TABLE,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Write ratio.png and bandwidth.png here.")] = None,
    merge: Annotated[Path | None, typer.Option(metavar="OUT.json", help="Write the merged result here.")] = None,
) -> None:
    """Print the report of result files, and draw their plots."""
    outcome, *others = map(result.load, files)
    for other in others:
        outcome.absorb(other)
    if merge:
        if merge.exists():
            raise UserError(f"{merge} exists. Name a new file for the merged result.")
        outcome.save(merge)
        note(f"wrote {merge}")
    if plots:
        from harness.report.plots import write  # Matplotlib is slow to import.

        written = write(outcome, plots)
        note(f"wrote {' and '.join(map(str, written))}" if written else "no row has enough samples to plot")
    show(outcome, format)


def register(app: typer.Typer) -> None:
    """Add the `report` command."""
    app.command("report")(report_command)
