"""`harness report`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.report import command
from harness.report.command import Format


def report_command(
    paths: Annotated[list[Path], typer.Argument(metavar="RESULT.json...", help="Several A/B results are merged.")],
    format: Annotated[Format, typer.Option(help="What to print.")] = Format.TABLE,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the plots here.")] = None,
    merge: Annotated[Path | None, typer.Option(metavar="OUT.json", help="Write the merged result here.")] = None,
    against: Annotated[Path | None, typer.Option(metavar="RESULT.json", help="Fail if worse than this.")] = None,
) -> None:
    """Print the report of result files, draw their plots, or hold them to a baseline."""
    command.run(paths, format, plots, merge, against)


def register(app: typer.Typer) -> None:
    """Add the `report` command."""
    app.command("report")(report_command)
