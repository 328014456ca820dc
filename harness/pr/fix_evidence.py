"""The evidence for a fix: its test fails on the pin, and passes with it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

from harness import process
from harness.build import builds, gpu, toolkit
from harness.build.builds import Build
from harness.check import backend_ops, sanitizer
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, CheckResult, Outcome, Pool
from harness.errors import UserError
from harness.execute.arms import Arm
from harness.execute.conditions import Conditions
from harness.pr import sections
from harness.pr.branch import KEEP_EDITS, Branch
from harness.pr.fixes import Fix
from harness.pr.sections import Section, Status
from harness.report import notes
from harness.report.tables import Table
from harness.source.series import Selection

_REGRESSION_TEST = "Fails before, passes after"
_NEEDS_GPU = "run this command on a GPU"
_BY_HAND = Section(
    "Speed and perplexity", Status.MISSING, "a fix has no toggle; run llama-bench and llama-perplexity on both commits"
)


def gather(branch: Branch, fix: Fix) -> tuple[list[str], list[Section]]:
    """Build and run both commits. Returns the lines about the machine, and the sections."""
    card = gpu.detect()
    if card is None and branch.changes_cuda:
        titles = (_REGRESSION_TEST, "test-backend-ops", "Sanitizers")
        return [], [*(Section(title, Status.MISSING, _NEEDS_GPU) for title in titles), _BY_HAND]
    unfixed = _build(branch, branch.parent, card)
    before = {_name(test): _before(unfixed, test) for test in fix.tests}
    fixed = _build(branch, branch.head, card)
    after = _run_all(fixed, {_name(test): backend_ops.command(fixed, test) for test in fix.tests}, backend_ops.judge)
    whole_ops = {test.op: backend_ops.command(fixed, Selection(test.op)) for test in fix.tests}
    setup = Conditions(card.name if card else None, card.driver if card else None, fixed.build.info, None, {})
    return notes.machine(setup), [
        _regression_test(before, after),
        sections.of_checks("test-backend-ops", _run_all(fixed, whole_ops, backend_ops.judge), ""),
        _sanitized(fixed, fix),
        _BY_HAND,
    ]


def _build(branch: Branch, commit: str, card: gpu.Gpu | None) -> Arm:
    branch.checkout.move_to(commit, KEEP_EDITS)
    info, cuda = {"upstream": branch.pin, "tree": commit}, None
    if card:
        cuda = toolkit.ensure([card.arch])
        info |= {"arch": card.arch, "cuda": cuda.version(), "cccl": cuda.cccl_version()}
    folder = builds.configured(branch.checkout, cuda, card.arch if card else None)
    folder.build(["ggml-cpu", *(["ggml-cuda"] if cuda else []), "test-backend-ops"])
    return Arm("branch", Build.of(folder, cuda, info))


def _run(arm: Arm, command: process.Command) -> CompletedProcess[str]:
    return process.run(command, env=arm.env(**FEW_THREADS), timeout=TIMEOUT_SECONDS)


def _before(arm: Arm, selection: Selection) -> tuple[bool, str]:
    """Whether the cases show a fault: one is wrong, aborts or hangs. Cases that do not run show none."""
    try:
        completed = _run(arm, backend_ops.command(arm, selection))
    except process.TimedOut:
        return True, f"still running after {TIMEOUT_SECONDS} s"
    outcome = backend_ops.judge(completed)
    if completed.returncode < 0:
        return True, outcome.problems[0]
    if not outcome.cases:
        return False, "; ".join(["no case ran", *outcome.problems])
    if outcome.problems:
        return True, f"{len(outcome.problems)} of {outcome.cases} cases fail, first {outcome.problems[0]}"
    return False, f"{outcome.cases} cases pass"


def _run_all(
    arm: Arm, commands: dict[str, list[str | Path]], judge: Callable[[CompletedProcess[str]], Outcome]
) -> list[CheckResult]:
    def work(command: process.Command) -> Outcome:
        return judge(_run(arm, command))

    with Pool() as pool:
        for name, command in commands.items():
            pool.check(name, arm.name, partial(work, command))
        return pool.results()


def _regression_test(before: dict[str, tuple[bool, str]], after: list[CheckResult]) -> Section:
    rows = [
        [check.name, before[check.name][1], f"{check.cases} cases pass" if check.passed else check.detail]
        for check in after
    ]
    tables = [Table(_REGRESSION_TEST, ["Cases", "The pin with the test", "With the fix"], rows)]
    if not all(check.passed for check in after):
        return Section(_REGRESSION_TEST, Status.FAILED, "the test does not pass with the fix", tables)
    if not any(failed for failed, _ in before.values()):
        return Section(_REGRESSION_TEST, Status.FAILED, "the test does not fail without the fix", tables)
    return Section(_REGRESSION_TEST, Status.PASSED, f"{sum(check.cases for check in after):,} cases", tables)


def _sanitized(arm: Arm, fix: Fix) -> Section:
    if not arm.build.cuda:
        return Section("Sanitizers", Status.MISSING, _NEEDS_GPU)
    try:
        program = sanitizer.find()
    except UserError:
        return Section("Sanitizers", Status.MISSING, "put compute-sanitizer on PATH")
    commands = {
        f"{tool} {_name(test)}": [program, "--tool", tool, "--report-api-errors", "no", *backend_ops.command(arm, test)]
        for test in fix.tests
        for tool in sanitizer.TOOLS
    }
    return sections.of_checks("Sanitizers", _run_all(arm, commands, sanitizer.judge), "")


def _name(selection: Selection) -> str:
    return f"{selection.op} {selection.params}".strip()
