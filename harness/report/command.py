"""`harness report`, and the report with which each measurement ends."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from harness import outputs
from harness.attention import quality_result
from harness.attention import result as evaluation_result
from harness.check.result import CheckFile
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.measure.result import Result
from harness.report import advice, analysis, checks, evaluation, files, folding, gate, notes, quality, text


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"


def show(outcome: files.ResultFile, format: Format = Format.TABLE, path: Path | None = None) -> None:
    """Print a result's report, then fail if its run did. With its `path`, the terminal is told how to complete it."""
    if isinstance(outcome, CheckFile):
        _print("the checks", checks.report(outcome), format)
    elif isinstance(outcome, evaluation_result.Result):
        _print("the evaluation", evaluation.of(outcome), format)
    elif isinstance(outcome, quality_result.Result):
        _print("the test of quality", quality.of(outcome), format)
    elif isinstance(outcome, folding.Result):
        _print("the folding", folding.report(outcome), format)
    elif format is Format.CSV:
        print(text.comma_separated(outcome), end="", flush=True)
        _fail("the A/B", analysis.failures(outcome))
    else:
        report = text.of(outcome)
        hints = notes.advice(outcome, path) if path and format is Format.TABLE else []
        _print("the A/B", replace(report, caveats=report.caveats + hints + advice.for_models(outcome)), format)


def _print(subject: str, report: text.Report, format: Format) -> None:
    print(report.markdown() if format is Format.MARKDOWN else report.terminal(), end="", flush=True)
    _fail(subject, report.failures)


def _fail(subject: str, failures: list[str]) -> None:
    if failures:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        raise CheckFailed(f"{subject} failed: {failures[0].splitlines()[0]}{more}")


def run(paths: Sequence[Path], format: Format, plots: Path | None, merge: Path | None, against: Path | None) -> None:
    if against and format is Format.CSV:
        raise UserError("--against prints a table or Markdown. Leave out --format csv.")
    outcome = files.merged(paths)
    comparison = gate.compare(outcome, files.load(against)) if against else None
    if not isinstance(outcome, Result) and (merge or format is Format.CSV):
        raise UserError(f"{paths[0]} is from `{files.command(outcome)}`. --merge and CSV are for an A/B.")
    if merge:
        outputs.require_new(merge, "Name a new file for the merged result.")
    if plots:
        draw(outcome, plots)
    if merge and isinstance(outcome, Result):
        outcome.save(merge)
        note(f"wrote {merge}")
    if comparison:
        _print("the gate", comparison, format)
        note("the gate passed")
    else:
        show(outcome, format, merge or (paths[0] if len(paths) == 1 else None))


def draw(outcome: files.ResultFile, folder: Path) -> None:
    """Write a result's plots."""
    from harness.report import evaluation_plot, plots  # Matplotlib is slow to import.

    if not isinstance(outcome, Result | evaluation_result.Result):
        raise UserError(f"a result of `{files.command(outcome)}` has no plot. --plots is for an A/B or an evaluation.")
    written = plots.write(outcome, folder) if isinstance(outcome, Result) else evaluation_plot.write(outcome, folder)
    note(f"wrote {' and '.join(map(str, written))}" if written else "no row has enough samples to plot")
