"""Upstream's `test-backend-ops`, read row by row, since its exit status alone proves little."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.measure.arms import Arm, device
from harness.source.series import Patch, Selection

# The text of a failure comes in front of its row, on the same line.
_ROW = re.compile(r"^(.*?)INSERT INTO test_backend_ops \((.*?)\) VALUES \('(.*)'\);$", re.MULTILINE)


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


def add(pool: Pool, patches: Sequence[Patch], arms: Sequence[Arm]) -> None:
    """Give each op a process of its own, so that a name which selects nothing fails."""
    selections = [selection for patch in patches for selection in (*map(Selection, patch.ops), *patch.tests)]
    for selection in dict.fromkeys(selections):
        for arm in arms:
            pool.check(f"ops {selection.op} {selection.params}".strip(), arm.name, partial(_run, arm, selection))


def _run(arm: Arm, selection: Selection) -> Outcome:
    return judge(process.run(command(arm, selection), env=arm.env(**FEW_THREADS), timeout=TIMEOUT_SECONDS))
