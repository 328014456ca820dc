"""The gate, over the files that the GPU runner made. A pull request's files are data, and are never run."""

from dataclasses import dataclass
from pathlib import Path

from harness.errors import UserError
from harness.report import files, folding, gate, text
from harness.report.files import ResultFile

# The commands of .github/runner/measure.sh. `eval` gives a file only for a series that has transformed attention.
_REQUIRED = ("check", "ab")
_OPTIONAL = ("eval",)
_MAX_SUMMARY = 300


@dataclass(frozen=True)
class Verdict:
    passed: bool
    markdown: str


def judge(folder: Path) -> Verdict:
    """Hold folder/candidate to folder/baseline. Raises UserError when the baseline is at fault."""
    passed, summary, reports = True, [], []
    for name in (*_REQUIRED, *_OPTIONAL):
        baseline, candidate = (folder / side / f"{name}.json" for side in ("baseline", "candidate"))
        if name in _OPTIONAL and not baseline.exists():
            summary.append(f"{name}: not judged, since the baseline has no such result")
            continue
        failures, report = _compare(candidate, _baseline(baseline))
        passed &= not failures
        summary.append(f"{name}: {f'FAILED: {failures[0]}' if failures else 'passed'}"[:_MAX_SUMMARY])
        if report:
            reports.append(f"## `harness {name}`\n\n{report}")
    return Verdict(passed, "\n\n".join([text.bullets(summary), *reports]))


def _baseline(path: Path) -> ResultFile:
    try:
        baseline = files.load(path)
        gate.compare(baseline, baseline)  # It refuses a baseline that holds nothing.
        if isinstance(baseline, folding.Result) or baseline.conditions.gpu is None:
            raise UserError(f"{path} was measured with no GPU.")
    except UserError as error:
        raise UserError(f"there is no baseline, so the pull request stays in the queue: {error}") from None
    return baseline


def _compare(path: Path, baseline: ResultFile) -> tuple[list[str], str]:
    """The failures, and the report in Markdown if there is one."""
    if not path.exists():
        return ["there is no result: the commit does not merge, build or finish in time"], ""
    try:
        report = gate.compare(files.load(path), baseline)
        return report.failures, report.markdown()
    except Exception as error:  # Whatever is wrong with one pull request's file, the queue has to move on.
        return [f"the result cannot be judged: {error}"], ""
