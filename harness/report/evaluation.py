"""The report of an evaluation: one ranking for each problem."""

import statistics

from harness.attention import config, evaluate
from harness.attention.result import EXACT, Result, Row
from harness.report.tables import Table
from harness.report.text import Report

_HEADERS = ["Setting", "n', d'", "Trials", "Error", "Accuracy", "Lowest", "ms", "MB", "Total score", "Verdict"]


def device(result: Result) -> str:
    return result.conditions.gpu or ("CPU precheck" if result.precheck else "CPU")


def of(result: Result) -> Report:
    lines = [f"Transformed against exact attention: {device(result)}."]
    if result.precheck:
        lines.append("A precheck only shows that the op runs. The evaluation takes a GPU, or --full.")
    if not result.conditions.gpu:
        lines.append(
            "No GPU was used. Latency is one thread's processor time, and memory is the operands and the result."
        )
    lines.append(f"A setting passes at a mean accuracy of {result.threshold:g}.")
    lines.append(f"The error of an exact row is against NumPy, and every other error is against the row '{EXACT}'.")
    tables = [
        Table(_title(result, rows[0]), _HEADERS, [_cells(result, row) for row in rows]) for _, rows in result.rankings()
    ]
    return Report(lines, tables, [_verdict(result)], list(evaluate.failures(result, config.evaluation())))


def _verdict(result: Result) -> str:
    speedups = result.speedups()
    if not speedups:
        return "No setting passes on all inputs."
    setting, ratios = max(speedups.items(), key=lambda item: statistics.geometric_mean(item[1]))
    return (
        f"The fastest setting that passes on all inputs is {setting}: {statistics.geometric_mean(ratios):.2f}x the "
        f"speed of the fastest exact row, from {min(ratios):.2f}x to {max(ratios):.2f}x."
    )


def mean_error(row: Row) -> float:
    return statistics.fmean(float("inf") if trial.error is None else trial.error for trial in row.trials)


def milliseconds(row: Row) -> float:
    return row.ns / 1e6


def _title(result: Result, row: Row) -> str:
    source = result.captures.get(row.problem.inputs)
    return f"{row.problem} ({source})" if source else str(row.problem)


def _cells(result: Result, row: Row) -> list[str]:
    if not row.trials:
        return [row.setting, *[""] * (len(_HEADERS) - 2), f"declined: {row.declined}"]
    return [
        row.setting,
        f"{row.options['n_rows']}, {row.options['n_channels']}" if row.options else "",
        str(len(row.trials)),
        f"{mean_error(row):.4f}",
        f"{row.accuracy:.4f}",
        f"{min(trial.accuracy for trial in row.trials):.4f}",
        f"{milliseconds(row):,.3f}",
        f"{max(trial.memory for trial in row.trials) / 1e6:,.2f}",
        f"{row.score:,.5f}",
        "passes" if result.passes(row) else "fails",
    ]
