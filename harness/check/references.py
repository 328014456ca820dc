"""Compares small graphs with NumPy or with the CPU. Run as a module, this is the worker that does so in one arm."""

import argparse
import json
import sys
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from harness import process
from harness.check import cases, extremes, fusions, rope, rows
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.check.trial import Cases, Mismatch
from harness.errors import CheckFailed, UserError
from harness.execute import workers
from harness.execute.arms import LEGACY, Arm, device
from harness.execute.ggml import Backend, GgmlError
from harness.source import series
from harness.source.series import Patch

GROUPS = ("fwht", "matvec", "graphs")
# The groups of the full check, by the first word of their rows. The pin fails some cases of the first four.
HARD_GROUPS = {"fusions": "cpu", "hazards": "cpu", "extremes": "numpy", "rope": "numpy", "more-matvec": "numpy"}

_AMPERE = 80  # Earlier GPUs keep upstream's mat-vec and attention.
_HOPPER = 90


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
    for arm in (arm for arm in arms if arm.name != LEGACY and _bf16_columns(arm)):
        pool.check("numpy wide", arm.name, partial(_run_worker, arm, "wide"))


def add_hard(pool: Pool, arms: Sequence[Arm]) -> None:
    """The legacy arm runs the graphs too, which tells a fault that the patched arm inherits from one of its own."""
    for group, reference in HARD_GROUPS.items():
        for arm in arms:
            if arm.name != LEGACY:
                pool.check(f"{reference} {group}", arm.name, partial(_run_worker, arm, group))
            elif reference == "cpu":
                pool.check(f"{reference} {group}", arm.name, partial(_known_faults, arm, group))


def compare(backend: Backend, group: Cases) -> Outcome:
    """Run each case. Its name goes to stderr first, so that the last line there names one that crashes."""
    errors, problems = [], []
    for name, trial in group:
        print(name, file=sys.stderr, flush=True)
        try:
            error = trial(backend, np.random.default_rng(zlib.crc32(name.encode())))
        except (GgmlError, Mismatch) as failure:
            problems.append(f"{name}: {failure}")
            errors += [np.inf] if isinstance(failure, Mismatch) else []
            continue
        errors.append(error)
        if not error <= 1:
            cause = "the result is wrong" if error == np.inf else f"the error is {error:.3g} times the tolerance"
            problems.append(f"{name}: {cause}")
    return Outcome(len(errors), problems, f"the worst error is {max(errors, default=0):.2f} of the tolerance")


def _known_faults(arm: Arm, group: str) -> Outcome:
    try:
        outcome = _run_worker(arm, group)
    except CheckFailed as crash:
        return Outcome(1, [], f"known fault of the pin: {crash}")
    names = [problem.partition(": ")[0] for problem in outcome.problems]
    return Outcome(outcome.cases, [], "\n  ".join(["known faults of the pin:", *names]) if names else outcome.summary)


def _arch(arm: Arm) -> int:
    return int(arm.build.kernels_arch.rstrip("af")) if arm.build.cuda else 0


def _bf16_columns(arm: Arm) -> int | None:
    if _arch(arm) != _HOPPER:
        return None
    patches = series.load()
    off = arm.patches_off(patches)
    return min((p.bf16_columns for p in patches.patches if p.bf16_columns and p.name not in off), default=None)


def _run_worker(arm: Arm, group: str) -> Outcome:
    limit = cases.PIN_FWHT_LIMIT if arm.name == LEGACY else max(cases.FWHT_WIDTHS)
    command: list[str | Path] = [*workers.command(__name__), arm.build.bin, device(arm.build), group]
    command.append(str(limit))
    if arm.name != LEGACY and _arch(arm) >= _AMPERE:
        command.append("--strict")
    if columns := _bf16_columns(arm):
        command += ["--bf16", str(columns)]
    env = arm.env(**FEW_THREADS, **workers.python_path())
    completed = process.run(command, env=env, timeout=TIMEOUT_SECONDS)
    if completed.returncode != 0:
        raise CheckFailed(process.describe_failure(completed))
    return Outcome(**json.loads(completed.stdout.splitlines()[-1]))


def _cases(group: str, width: int, *, strict: bool, on_cpu: bool) -> Cases:
    longest = min(cases.LONGEST_ROW, width) if on_cpu else cases.LONGEST_ROW
    groups = {
        "fwht": cases.fwht(width),
        "matvec": cases.matvec(strict=strict, small=on_cpu, longest=longest),
        "more-matvec": cases.matvec(strict=strict, small=on_cpu, longest=longest, seed=1),
        "wide": cases.wide(small=on_cpu),
        "graphs": cases.graphs(),
        "extremes": extremes.cases(strict=strict, small=on_cpu),
        "rope": rope.cases(),
        "hazards": fusions.hazards(attention=strict or on_cpu),
        "fusions": fusions.random_graphs(small=on_cpu),
    }
    return groups[group] if group in groups else rows.GROUPS[group](strict or not on_cpu)


def _work() -> None:
    parser = argparse.ArgumentParser(description="Run one group of reference cases, and print its outcome as JSON.")
    parser.add_argument("bin", type=Path, help="the folder of a build's binaries")
    parser.add_argument("device", help="such as CUDA0. The CPU gets fewer and smaller cases")
    parser.add_argument("group", choices=[*GROUPS, "wide", *HARD_GROUPS, *rows.GROUPS])
    parser.add_argument("width", type=int, help="of the widest FWHT, and on the CPU of the widest matrix")
    parser.add_argument("--strict", action="store_true", help="ask for all that our kernels promise")
    parser.add_argument("--bf16", type=int, metavar="COLUMNS", help="allow for BF16 from so many columns on")
    parser.add_argument("--case", default="", metavar="TEXT", help="run only the cases whose name holds this")
    args = parser.parse_args()
    group = _cases(args.group, args.width, strict=args.strict, on_cpu=args.device == "CPU")
    chosen = (case for case in group if args.case in case[0])
    print(json.dumps(asdict(compare(Backend(args.bin, args.device, args.bf16), chosen))))


if __name__ == "__main__":
    _work()
