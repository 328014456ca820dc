"""A report for the terminal, as Markdown and as CSV."""

import csv
import io
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from tabulate import tabulate

from harness.console import printable
from harness.measure.result import Result
from harness.report import analysis, notes, tables
from harness.report.analysis import Findings
from harness.report.tables import Table

_NUMBERS = re.compile(r"([-\d.,x% ]|to|MiB)*")
_CSV_COLUMNS = (
    *("suite", "row", "arm", "samples", "ns", "stdev_ns", "per_second", "reference", "ratio", "low", "high"),
    *("verdict", "share_of_copy", "limit_ns", "torch_ns", "peak_memory", "random_weights"),
    *("architecture", "types", "gpu", "driver", "build"),
)


@dataclass(frozen=True)
class Report:
    """Plain text in its parts, which each format escapes in its own way."""

    conditions: list[str]
    tables: list[Table]
    caveats: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def terminal(self) -> str:
        blocks = ["\n".join(map(printable, self.conditions)), *map(plain_table, self.tables)]
        blocks.append("\n".join(map(printable, self.caveats)))
        blocks += ["\n".join(map(printable, f"FAILED: {failure}".split("\n"))) for failure in self.failures]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def markdown(self) -> str:
        blocks = [bullets(self.conditions + self.caveats), *map(markdown_table, self.tables)]
        if self.failures:
            blocks.append(f"### Failed\n\n{bullets(self.failures)}")
        return "\n\n".join(filter(None, blocks)) + "\n"


def of(result: Result) -> Report:
    return Report(notes.conditions(result), tables.build(result), notes.caveats(result), analysis.failures(result))


def terminal(result: Result) -> str:
    return of(result).terminal()


def markdown(result: Result) -> str:
    return of(result).markdown()


def plain_table(table: Table) -> str:
    return f"{printable(table.title)}\n{_tabulate(table, 'simple', printable)}"


def markdown_table(table: Table) -> str:
    return f"### {_markdown_text(table.title)}\n\n{_tabulate(table, 'pipe', _markdown_text)}"


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_markdown_text(line)}" for line in lines)


def comma_separated(result: Result) -> str:
    """One line for each row and arm."""
    output = io.StringIO()
    writer = csv.DictWriter(output, _CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(_csv_line(row, arm) for row in analysis.findings(result) for arm in row.arms())
    return output.getvalue()


def _csv_line(found: Findings, arm: str) -> dict[str, object]:
    row, times = found.row, found.times(arm)
    line: dict[str, object] = {
        "suite": row.suite,
        "row": row.name,
        "arm": arm,
        "samples": len(times),
        "ns": found.ns(arm),
        "stdev_ns": statistics.stdev(times) if len(times) > 1 else None,
        "per_second": found.rate(arm),
        "share_of_copy": found.bandwidth_share(arm),
        "limit_ns": found.limit_ns(),
        "torch_ns": row.torch_ns,
        "peak_memory": found.peak_memory(arm),
        "random_weights": row.model and row.model.random_weights,
        "architecture": row.model and row.model.architecture,
        "types": row.model and " ".join(row.model.types),
        "gpu": found.result.conditions.gpu,
        "driver": found.result.conditions.driver,
        "build": notes.build(found.result.conditions),
    }
    if arm != found.reference(arm):
        line |= {"reference": found.reference(arm), "verdict": found.verdict(arm)}
        if speedup := found.speedup(arm):
            line |= {"ratio": speedup.ratio, "low": speedup.interval[0], "high": speedup.interval[1]}
    return {column: _cell_text(value) if isinstance(value, str) else value for column, value in line.items()}


def _tabulate(table: Table, style: str, escape: Callable[[str], str]) -> str:
    """Leaves out empty columns, and aligns those of numbers to the right."""
    named = zip(table.headers, zip(*table.rows, strict=True), strict=True)
    headers, columns = zip(*((header, cells) for header, cells in named if any(cells)), strict=True)
    numeric = (all(map(_NUMBERS.fullmatch, cells)) for cells in columns)
    alignment = ["right" if is_numeric else "left" for is_numeric in numeric]
    rows = [list(map(escape, cells)) for cells in zip(*columns, strict=True)]
    return tabulate(rows, headers, tablefmt=style, disable_numparse=True, colalign=alignment)


def _markdown_text(text: str) -> str:
    # An underscore inside a word, as in q2_0, is not markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _cell_text(text: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)
