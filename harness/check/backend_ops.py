"""Upstream's `test-backend-ops`, read row by row, since its exit status alone proves little."""

import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.execute.arms import LEGACY, Arm, device
from harness.source.series import Patch, Selection

# The text of a failure comes in front of its row, on the same line.
_ROW = re.compile(r"^(.*?)INSERT INTO test_backend_ops \((.*?)\) VALUES \('(.*)'\);$", re.MULTILINE)
# A name, with the parameters of one case if it has them.
_OP = re.compile(r"\w+(?:\([^()]*\))?")


def command(arm: Arm, selection: Selection) -> list[str | Path]:
    """The command that compares the selected cases with the CPU's reference ops."""
    program = arm.build.bin / "test-backend-ops"
    params = ["-p", selection.params] if selection.params else []
    return [program, "test", "-b", device(arm.build), "--output", "sql", "-o", selection.op, *params]


def judge(completed: CompletedProcess[str]) -> Outcome:
    """The outcome of a run with `--output sql`. Unsupported cases do not count as run."""
    ran, unsupported, problems = 0, 0, []
    for complaint, columns, values in _ROW.findall(completed.stdout):
        row = dict(zip(columns.split(", "), values.split("', '"), strict=True))
        if row["supported"] != "1":
            unsupported += 1
            continue
        ran += 1
        if row["passed"] != "1":
            problems.append(f"{row['op_name']}({row['op_params']}): {complaint.strip() or row['error_message']}")
    if unsupported and not ran:
        problems.append(f"all {unsupported} cases are unsupported")
    if completed.returncode < 0 or (completed.returncode != 0 and not problems):
        problems.insert(0, process.describe_failure(completed))
    return Outcome(ran, problems, f"{unsupported} more are unsupported" if unsupported else "")


def known_fault(completed: CompletedProcess[str]) -> Outcome:
    """The outcome of cases that the pin may fail, or abort on. It is a failure only if they select nothing."""
    outcome = judge(completed)
    if not outcome.problems:
        return Outcome(outcome.cases, [], "the pin's known fault did not show")
    aborted = completed.returncode < 0
    return Outcome(outcome.cases + aborted, [], f"known fault of the pin: {outcome.problems[0].splitlines()[0]}")


def singly(selections: Sequence[Selection]) -> list[Selection]:
    """One for each op. In a list with commas, the cases of one would pass for all."""
    return [replace(selection, op=op) for selection in selections for op in _OP.findall(selection.op)]


def listed(patch: Patch) -> list[Selection]:
    """The cases that both arms have to pass."""
    return singly([*map(Selection, patch.ops), *patch.tests])


def name(selection: Selection) -> str:
    return f"ops {selection.op} {selection.params}".strip()


def add(pool: Pool, patches: Sequence[Patch], arms: Sequence[Arm], idle: Set[str]) -> None:
    """Give each selection its own process, so that one which selects nothing fails, and an abort stops no other.

    The `idle` patches do not run on this card, so they cannot mend the pin's faults.
    """
    for patch in patches:
        if patch.toggle and patch.test_files and not (patch.ops or patch.tests or patch.faults):
            unlisted = Outcome(0, [f"its entry has no `ops`, so no case of {patch.test_files[0]} runs"])
            pool.check(f"ops of {patch.name}", arms[0].name, partial(replace, unlisted))
    faults = [selection for patch in patches for selection in singly(patch.faults)]
    unmended = [selection for patch in patches if patch.name in idle for selection in singly(patch.faults)]
    for selection in dict.fromkeys([selection for patch in patches for selection in listed(patch)] + faults):
        for arm in arms:
            runs_the_pin = arm.name == LEGACY or selection in unmended or (selection.cpu_too and not arm.build.cuda)
            verdict = known_fault if selection in faults and runs_the_pin else judge
            pool.check(name(selection), arm.name, partial(_run, arm, selection, verdict))


def _run(arm: Arm, selection: Selection, verdict: Callable[[CompletedProcess[str]], Outcome]) -> Outcome:
    return verdict(process.run(command(arm, selection), env=arm.env(**FEW_THREADS), timeout=TIMEOUT_SECONDS))
