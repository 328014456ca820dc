"""The gate: whether a result is as good as a baseline of the same kind, from the same model of GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.attention import result as evaluation
from harness.check.pool import CheckResult
from harness.check.result import CheckFile
from harness.errors import UserError
from harness.execute.arms import LEGACY, PATCHED
from harness.execute.conditions import Conditions
from harness.measure import changes, stats
from harness.measure.result import Check, Result
from harness.report import analysis, files, folding, notes, text
from harness.report.analysis import Findings
from harness.report.files import ResultFile
from harness.report.tables import RATIO, Table, ratio_cells
from harness.report.text import Report

ACCURACY_MARGIN = 0.001
"""Twice the rounding error of F16, so that another order of sums is not taken for a loss."""

# The keys of a build that a change of the series alters.
_SOURCE = {"tree", "series"}


@dataclass(frozen=True)
class Line:
    """One row beside the baseline's."""

    name: str
    cells: list[str]
    verdict: str
    problem: str | None = None


def compare(candidate: ResultFile, baseline: ResultFile) -> Report:
    """The comparison. The gate passes if it has no failures, among which are the candidate's own."""
    if isinstance(candidate, folding.Result) or isinstance(baseline, folding.Result):
        raise UserError("a record of folding has no gate. Name two files of `ab`, of `check -o` or of `eval`.")
    ours, theirs = candidate.conditions, baseline.conditions
    if ours.gpu != theirs.gpu:
        raise UserError(
            f"the result is from {ours.gpu or 'a CPU'} and the baseline from {theirs.gpu or 'a CPU'}. "
            "Measure both on one model of GPU."
        )
    if isinstance(candidate, Result) and isinstance(baseline, Result):
        report = _timings(candidate, baseline)
    elif isinstance(candidate, CheckFile) and isinstance(baseline, CheckFile):
        report = _checks(candidate, baseline)
    elif isinstance(candidate, evaluation.Result) and isinstance(baseline, evaluation.Result):
        report = _evaluations(candidate, baseline)
    else:
        raise UserError(
            f"the result is from `{files.command(candidate)}` and the baseline from `{files.command(baseline)}`. "
            "Name two files of `ab`, of `check -o` or of `eval`."
        )
    source = f"Baseline: tree {theirs.build.get('tree', 'unknown')[:12]}"
    return replace(report, conditions=[*report.conditions, source], caveats=report.caveats + _differences(ours, theirs))


def _timings(candidate: Result, baseline: Result) -> Report:
    before = {f.row.name: f for f in analysis.findings(baseline) if len(f.times(PATCHED)) > 1}
    after = {f.row.name: f for f in analysis.findings(candidate)}
    _require_content(bool(before))
    lacking = {name: reason for name, old in before.items() if (reason := _lacks(after.get(name), old))}
    shared = [name for name in before if name not in lacking]
    found = changes.between([(_arms(before[name]), _arms(after[name])) for name in shared])
    judged = {name: change for name, change in zip(shared, found, strict=True) if change}
    lines = [_timing(name, judged.get(name), lacking.get(name)) for name in before | after]
    own = text.of(candidate)
    failures = own.failures + _missing_checks(candidate.checks, baseline.checks) + _problems(lines)
    table = _table("The patched arm's speed over the baseline's", [*RATIO, "Legacy arm's ratio"], lines)
    return replace(own, tables=[table, *own.tables], failures=failures)


def _lacks(after: Findings | None, before: Findings) -> str | None:
    if after is None:
        return "the baseline has this row, and the result lacks it"
    if not after.row.is_defined_as(before.row):
        return "the result defines this row differently, so it lacks the baseline's"
    return None if len(after.times(PATCHED)) > 1 and after.is_complete() else "the row lacks samples"


def _arms(row: Findings) -> changes.Arms:
    return row.times(LEGACY), row.times(PATCHED)


def _timing(name: str, change: changes.Change | None, lacking: str | None) -> Line:
    if change is None:
        return Line(name, [], "missing" if lacking else "new", lacking)
    return Line(name, [*ratio_cells(change.patched), ratio_cells(change.legacy)[0]], change.verdict, change.problem)


def _checks(candidate: CheckFile, baseline: CheckFile) -> Report:
    _require_content(bool(baseline.checks))
    failures = analysis.failed_checks(candidate.checks) + _missing_checks(candidate.checks, baseline.checks)
    if candidate.allowance > baseline.allowance:
        failures.append(f"the logits' allowance rose from {baseline.allowance:g} to {candidate.allowance:g}")
    conditions = [*notes.machine(candidate.conditions), notes.count(candidate.checks)]
    return Report(conditions, [], [] if candidate.conditions.gpu else [notes.NO_GPU], failures)


def _evaluations(candidate: evaluation.Result, baseline: evaluation.Result) -> Report:
    before = {row.name: row for row in baseline.rows if row.trials}
    after = {row.name: row for row in candidate.rows if row.trials}
    _require_content(bool(before))
    shared = {name: row for name, old in before.items() if (row := _with_seeds_of(old, after.get(name)))}
    times = [([t.ns for t in before[name].trials], [t.ns for t in row.trials]) for name, row in shared.items()]
    speedups = dict(zip(shared, stats.speedups(times), strict=True))
    lines = [
        _evaluation(name, shared.get(name), before.get(name), speedups.get(name), baseline) for name in before | after
    ]
    table = _table("Accuracy, and speed over the baseline's", ["Baseline", "Accuracy", *RATIO], lines)
    caveats = [] if candidate.conditions.gpu else [notes.NO_GPU]
    return Report(notes.machine(candidate.conditions), [table], caveats, _problems(lines))


def _with_seeds_of(before: evaluation.Row, after: evaluation.Row | None) -> evaluation.Row | None:
    trials = {trial.seed: trial for trial in after.trials} if after else {}
    if any(trial.seed not in trials for trial in before.trials):
        return None
    return replace(before, trials=[trials[trial.seed] for trial in before.trials])


def _evaluation(
    name: str,
    after: evaluation.Row | None,
    before: evaluation.Row | None,
    speedup: stats.Speedup | None,
    baseline: evaluation.Result,
) -> Line:
    """Holds the trials that have the baseline's seeds to the baseline's threshold."""
    if before is None:
        return Line(name, [], "new")
    if after is None:
        return Line(name, [], "missing", "the baseline has trials of this row that the result lacks")
    cells = [f"{before.accuracy:.4f}", f"{after.accuracy:.4f}", *ratio_cells(speedup)]
    if after.accuracy < before.accuracy - ACCURACY_MARGIN or (baseline.passes(before) and not baseline.passes(after)):
        return Line(name, cells, "less accurate", f"the accuracy fell from {cells[0]} to {cells[1]}")
    if any(new.error is None and old.error is not None for new, old in zip(after.trials, before.trials, strict=True)):
        return Line(name, cells, "less accurate", "the output is no longer finite")
    if speedup is None:
        return Line(name, cells, "as accurate")
    return Line(name, cells, speedup.verdict, changes.Change(speedup, None, None).problem)


def _missing_checks(checks: Sequence[Check | CheckResult], baseline: Sequence[Check | CheckResult]) -> list[str]:
    if not checks:
        return ["the result holds no checks"]
    ran = {(check.name, check.arm) for check in checks}
    lacking = (check for check in baseline if (check.name, check.arm) not in ran)
    return [f"check {c.name} ran in the baseline's {c.arm} arm, and the result lacks it" for c in lacking]


def _require_content(has_content: bool) -> None:
    if not has_content:
        raise UserError("the baseline holds nothing to compare with. Name the result of a finished run.")


def _table(title: str, headers: list[str], lines: list[Line]) -> Table:
    rows = [[line.name, *(line.cells or [""] * len(headers)), line.verdict] for line in lines]
    return Table(title, ["Row", *headers, "Verdict"], rows)


def _problems(lines: list[Line]) -> list[str]:
    return [f"{line.name}: {line.problem}" for line in lines if line.problem]


def _differences(ours: Conditions, theirs: Conditions) -> list[str]:
    """What can move a timing besides the series."""
    new, old = ({"driver": setup.driver, **setup.build, **setup.variables} for setup in (ours, theirs))
    changed = (key for key in sorted(old | new) if key not in _SOURCE and old.get(key) != new.get(key))
    return [
        f"The baseline differs in {key}: {old.get(key) or 'none'}, not {new.get(key) or 'none'}." for key in changed
    ]
