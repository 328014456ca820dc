"""Compares small graphs with NumPy. Run as a module, this is the worker that does so in one arm."""

import json
import sys
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from harness import process
from harness.check import cases, rows
from harness.check.mirror import Cases
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.errors import CheckFailed, UserError
from harness.measure.arms import LEGACY, Arm, device
from harness.measure.ggml import Backend, GgmlError
from harness.measure.programs import python_path
from harness.source.series import Patch

GROUPS = ("fwht", "matvec", "graphs")


def add(pool: Pool, arms: Sequence[Arm], patches: Sequence[Patch] = ()) -> None:
    """Add a worker for each group and arm, since toggles are read once in a process.

    The `references` of a patch ask for more than the pin gives, so they leave out the legacy arm.
    """
    stricter = [group for patch in patches for group in patch.references]
    if unknown := set(stricter) - rows.GROUPS.keys():
        raise UserError(f"a patch names the unknown reference {min(unknown)!r}. Choose from: {', '.join(rows.GROUPS)}.")
    for group in (*GROUPS, *stricter):
        for arm in (arm for arm in arms if group in GROUPS or arm.name != LEGACY):
            pool.check(f"numpy {group}", arm.name, partial(_run_worker, arm, group))


def compare(backend: Backend, group: Cases) -> Outcome:
    """Run each case. Its name goes to stderr first, so that the last line there names one that crashes."""
    errors, problems = [], []
    for name, trial in group:
        print(name, file=sys.stderr, flush=True)
        try:
            with backend.graph() as graph:
                error = trial(graph, np.random.default_rng(zlib.crc32(name.encode())))
        except GgmlError as refusal:
            problems.append(f"{name}: {refusal}")
            continue
        errors.append(error)
        if not error <= 1:
            cause = "the result is wrong" if error == np.inf else f"the error is {error:.3g} times the tolerance"
            problems.append(f"{name}: {cause}")
    return Outcome(len(errors), problems, f"the worst error is {max(errors, default=0):.2f} of the tolerance")


def _run_worker(arm: Arm, group: str) -> Outcome:
    limit = cases.PIN_FWHT_LIMIT if arm.name == LEGACY else max(cases.FWHT_WIDTHS)
    command: process.Command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        arm.build.bin,
        device(arm.build),
        group,
        str(limit),
    ]
    env = arm.env(**FEW_THREADS, **python_path())
    completed = process.run(command, env=env, timeout=TIMEOUT_SECONDS)
    if completed.returncode != 0:
        raise CheckFailed(process.describe_failure(completed))
    return Outcome(**json.loads(completed.stdout.splitlines()[-1]))


def _work(folder: str, device_name: str, group: str, fwht_limit: str) -> None:
    groups = {"fwht": cases.fwht(int(fwht_limit)), "matvec": cases.matvec(), "graphs": cases.graphs()}
    groups |= {name: make(device_name != "CPU") for name, make in rows.GROUPS.items()}
    print(json.dumps(asdict(compare(Backend(Path(folder), device_name), groups[group]))))


if __name__ == "__main__":
    _work(*sys.argv[1:])
