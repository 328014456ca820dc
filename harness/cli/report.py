"""`harness report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.measure.result import Result
from harness.report import analysis, checks, files, gate, text


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"


def show(outcome: Result, format: Format) -> None:
    """Print a result's report, then fail if its run did."""
    if format is Format.CSV:
        print(text.comma_separated(outcome), end="", flush=True)
        _fail("the A/B", analysis.failures(outcome))
    else:
        _print("the A/B", text.of(outcome), format)


def _print(subject: str, report: text.Report, format: Format) -> None:
    print(report.markdown() if format is Format.MARKDOWN else report.terminal(), end="", flush=True)
    _fail(subject, report.failures)


def _fail(subject: str, failures: list[str]) -> None:
    if failures:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        raise CheckFailed(f"{subject} failed: {failures[0].splitlines()[0]}{more}")


def report_command(
    paths: Annotated[list[Path], typer.Argument(metavar="RESULT.json...", help="Several A/B results are merged.")],
    format: Annotated[Format, typer.Option(help="What to print.")] = Format.TABLE,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Write ratio.png and bandwidth.png here.")] = None,
    merge: Annotated[Path | None, typer.Option(metavar="OUT.json", help="Write the merged result here.")] = None,
    against: Annotated[Path | None, typer.Option(metavar="RESULT.json", help="Fail if worse than this.")] = None,
) -> None:
    """Print the report of result files, draw their plots, or hold them to a baseline."""
    if against and format is Format.CSV:
        raise UserError("--against prints a table or Markdown. Leave out --format csv.")
    outcome = files.merged(paths)
    comparison = gate.compare(outcome, files.load(against)) if against else None
    if isinstance(outcome, Result):
        _write(outcome, merge, plots)
    elif merge or plots or format is Format.CSV:
        raise UserError(f"{paths[0]} is from `{files.command(outcome)}`. --merge, --plots and CSV are for an A/B.")
    if comparison:
        _print("the gate", comparison, format)
        note("the gate passed")
    elif isinstance(outcome, Result):
        show(outcome, format)
    elif isinstance(outcome, checks.CheckFile):
        _print("the checks", checks.report(outcome), format)
    else:
        raise UserError(f"{paths[0]} is from `harness eval`. Name a baseline for it with --against.")


def _write(outcome: Result, merge: Path | None, plots: Path | None) -> None:
    if merge:
        if merge.exists():
            raise UserError(f"{merge} exists. Name a new file for the merged result.")
        outcome.save(merge)
        note(f"wrote {merge}")
    if plots:
        from harness.report.plots import write  # Matplotlib is slow to import.

        written = write(outcome, plots)
        note(f"wrote {' and '.join(map(str, written))}" if written else "no row has enough samples to plot")


def register(app: typer.Typer) -> None:
    """Add the `report` command."""
    app.command("report")(report_command)
