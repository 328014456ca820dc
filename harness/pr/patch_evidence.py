"""The evidence for a patch of the series."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.build import builds, gpu
from harness.check import backend_ops, sanitizer
from harness.check.pool import TIMEOUT_SECONDS, CheckResult
from harness.console import note
from harness.errors import CheckFailed
from harness.execute import arms
from harness.execute.arms import LEGACY, PATCHED
from harness.measure import profile
from harness.measure.model_source import ModelSource
from harness.measure.programs import Programs
from harness.measure.result import ALL_LEGACY, STOCK, Check, Result
from harness.pr import results as result_files
from harness.pr import sections
from harness.pr.results import Results
from harness.pr.sections import Section, Status
from harness.report import analysis, notes, tables
from harness.report import profile as profile_tables
from harness.report.analysis import Findings
from harness.report.tables import RATIO, Table, ratio_cells
from harness.source.series import Patch, Series

_NO_TOGGLE = "the patch has no toggle, so there is no arm to compare it with"
_MODEL_CHECKS = ("logits ", "flipped sign ", "endurance ", "kernels")
_VERDICTS = {"faster", "same", "slower", "too noisy"}


def machines(results: Results) -> list[str]:
    """The hardware and the toolkit behind each result."""
    lines = []
    for label, file in (("A/B", results.ab), ("Checks", results.check)):
        if file:
            lines.append(f"{label}: {'. '.join(notes.machine(file.conditions))}")
            if file.conditions.build["tree"] != results.tree:
                lines.append(f"{label}: the code on this branch was the same then, and the rest of the series was not")
    return lines


def gather(series: Series, name: str, results: Results, model: ModelSource, *, cuda: bool) -> list[Section]:
    """Reads the results, and takes the profile. For a `cuda` patch, a run on the CPU counts for nothing."""
    ab = results.ab if results.ab and results.ab.conditions.gpu else None
    check = results.check if results.check and (results.check.conditions.gpu or not cuda) else None
    checks: list[Check | CheckResult] = [*check.checks] if check else []
    named = {(c.name, c.arm) for c in checks}
    checks += [c for c in (ab.checks if ab else []) if (c.name, c.arm) not in named or not c.passed]
    remedy = f"on a GPU, run: {result_files.check_command(series, name)}"
    return [
        *_checks(series.with_dependencies(name), checks, remedy),
        *_speed(series.get(name), ab),
        _profile(series, series.get(name), model),
    ]


def _checks(patches: Sequence[Patch], checks: Sequence[Check | CheckResult], remedy: str) -> list[Section]:
    """Shows the checks of every patch on the branch, and requires those of the last."""

    def section(title: str, names: list[set[str]], absent: str) -> Section:
        found = [check for check in checks if check.name in set().union(*names)]
        complete = bool(names[-1]) and names[-1] <= {check.name for check in found}
        return sections.of_checks(title, found, remedy if names[-1] else absent, complete=complete)

    ops, sanitized = list(map(_op_checks, patches)), list(map(_sanitizer_checks, patches))
    models = [check for check in checks if check.name.startswith(_MODEL_CHECKS)]
    compared = any(check.name.startswith("logits ") for check in models)
    found = [
        section("test-backend-ops", ops, "the patch's entry names no cases"),
        section("Sanitizers", sanitized, "the patch's entry names no kernels, or no cases of its own"),
        sections.of_checks("Models with random weights", models, remedy, complete=compared),
    ]
    if checks and (never_ran := ops[-1] - {check.name for check in checks}):
        found[0] = replace(found[0], status=Status.FAILED, summary=f"the results lack {min(never_ran)}; {remedy}")
    shown = set().union(*ops, *sanitized, (check.name for check in models))
    if others := [check for check in checks if check.name not in shown and not check.passed]:
        found.append(sections.of_checks("Other checks", others, remedy))
    return found


def _op_checks(patch: Patch) -> set[str]:
    return set(map(backend_ops.name, backend_ops.listed(patch)))


def _sanitizer_checks(patch: Patch) -> set[str]:
    kinds = (*sanitizer.TOOLS, "sanitized kernels") if patch.kernels and patch.ops else ()
    return {f"{kind} {patch.name}" for kind in kinds}


def _speed(patch: Patch, ab: Result | None) -> list[Section]:
    remedy = f"on a GPU, run: {result_files.ab_command(patch.name)}" if patch.toggle else _NO_TOGGLE
    base = Section("Base build", Status.MISSING, remedy)
    if ab is None:
        return [Section("Speed", Status.MISSING, remedy), base]
    rows, failures = analysis.findings(ab), analysis.failures(ab)
    verdicts = Counter(row.verdict() for row in rows)
    status, summary = Status.PASSED, _tally(verdicts)
    if failures:
        status, summary = Status.FAILED, failures[0].splitlines()[0]
    elif not verdicts.keys() <= _VERDICTS or not all(row.is_complete() for row in rows):
        status, summary = Status.MISSING, "the A/B is unchecked or unfinished; repeat its command with --resume"
    elif not any(patch.name in row.patches_seen() for row in rows):
        status, summary = Status.MISSING, f"no row launched a kernel of {patch.name}; measure one that does"
    elif "faster" not in verdicts:
        status = Status.REVIEW
    if controls := [speedup for row in rows if (speedup := row.speedup(STOCK))]:
        apart = any(speedup.is_outside_margin for speedup in controls)
        summary_of_base = f"against all toggles legacy: {_tally(Counter(speedup.verdict for speedup in controls))}"
        base = Section(base.title, Status.FAILED if apart else Status.PASSED, summary_of_base)
    lines = [*_arms(patch, ab), *notes.caveats(ab), *failures]
    return [Section("Speed", status, summary, _speed_tables(rows), lines), base]


def _tally(verdicts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())


def _arms(patch: Patch, ab: Result) -> list[str]:
    lines = [
        f"Patched is the whole series. Legacy is the same binary with {patch.toggle}=1. The other patches are on in "
        "both, so the branch alone may gain more or less.",
        "Base is the stock pin, built apart. It has to match All legacy, the patched binary with every toggle set.",
    ]
    if dependents := [name for name in ab.flipped if name != patch.name]:
        lines.append(f"The toggle also turns off {', '.join(dependents)}: the ratio includes code that is not here.")
    return lines


def _speed_tables(rows: list[Findings]) -> list[Table]:
    headers = ["Row", "Base", "All legacy", "Legacy", "Patched", "Patched over legacy", RATIO[1], "Verdict"]
    by_title: dict[str, list[list[str]]] = {}
    for row in rows:
        figures = (tables.figure(row, arm) for arm in (STOCK, ALL_LEGACY, LEGACY, PATCHED))
        cells = [row.row.name, *figures, *ratio_cells(row.speedup()), row.verdict(), *ratio_cells(row.speedup(STOCK))]
        by_title.setdefault(tables.title(row), []).append(cells)
    return [Table(title, [*headers, "Base over all legacy", RATIO[1]], lines) for title, lines in by_title.items()]


def _profile(series: Series, patch: Patch, model: ModelSource) -> Section:
    card = gpu.detect()
    if not patch.toggle or card is None:
        return Section("Profile", Status.MISSING, "run this command on a GPU" if patch.toggle else _NO_TOGGLE)
    build, file = builds.ensure(), model.fetch()
    found, launched = [], set()
    for label, arm in (("Before", arms.legacy(build, series, patch.name)), ("After", arms.patched(build))):
        note(f"tracing the {arm.name} arm")
        try:
            steps = profile.decode_steps(Programs(arm, TIMEOUT_SECONDS), file.path, dependent_launch=False)
        except CheckFailed as error:
            return Section("Profile", Status.FAILED, f"the trace failed in the {arm.name} arm", notes=[str(error)])
        found.append(profile_tables.kernels(label, steps, instances=False))
        launched = {launch.name for step in steps for launch in step}
    subject = f"{model.name}{' (random weights)' if file.random_weights else ''} on {card.name}"
    if not any(part in name for part in patch.kernels for name in launched):
        return Section("Profile", Status.MISSING, f"{subject} launches no kernel of {patch.name}; name another with -m")
    return Section("Profile", Status.PASSED, f"a decode step of {subject}", found)
