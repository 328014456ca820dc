"""Upstream's own tests of whole models: every architecture against the CPU, and many contexts in threads.

A configuration that fails runs again with every toggle set, and is a known fault of the pin if it fails there too.
test-thread-safety compares no values.
"""

import re
import tempfile
from collections.abc import Sequence
from functools import partial
from subprocess import CompletedProcess

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.execute.arms import Arm, device
from harness.models import synth

# The first letters of the architectures of each process. The last takes any other.
ARCH_SHARDS = {
    "a-c": "[a-c]",
    "d-f": "[d-f]",
    "g": "g",
    "h-k": "[h-k]",
    "l": "l",
    "m": "m",
    "n-p": "[n-p]",
    "q-z": "[^a-p]",
}

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ROW = re.compile(r"^\|([^|\n]+\|[^|\n]+\| *(?:Dense|MoE))\|(.*)$", re.MULTILINE)
_THREADED = ["-ngl", "99", "-p", "the meaning of life is", "-n", "64", "-c", "256", "-ub", "32", "-np", "4", "-t", "2"]


def add(pool: Pool, threaded_models: Sequence[str], arm: Arm, pin: Arm) -> None:
    for name, letters in ARCH_SHARDS.items():
        pool.check(f"test-llama-archs {name}", arm.name, partial(archs, arm, pin, f"^{letters}"))
    for model in threaded_models:
        pool.check(f"test-thread-safety {model}", arm.name, partial(thread_safety, arm, model))


def archs(arm: Arm, pin: Arm, pattern: str) -> Outcome:
    """A row that fails in the pin too, with the same weights, is a known fault. An abort is never excused."""
    completed = _run_archs(arm, pattern)
    rows = _rows(completed)
    ran = sum("OK" in verdict or "FAIL" in verdict for verdict in rows.values())
    failed = {name: verdict for name, verdict in rows.items() if "FAIL" in verdict}
    if "Summary: " not in completed.stdout or (completed.returncode != 0 and not failed):
        return Outcome(ran, [f"at {next(reversed(rows), 'the start')}: {process.describe_failure(completed)}"])
    theirs = (
        _rows(_run_archs(pin, f"^({'|'.join({re.escape(name.split()[0]) for name in failed})})$")) if failed else {}
    )
    known = [name for name in failed if "FAIL" in theirs.get(name, "")]
    problems = [f"{name}: {failed[name]}; the pin has {theirs.get(name)}" for name in failed if name not in known]
    return Outcome(ran, problems, f"known faults of the pin: {', '.join(known)}" if known else "")


def thread_safety(arm: Arm, model: str) -> Outcome:
    """It compares no values: it shows that contexts which run at once neither crash nor fail."""
    # The seed keeps the tokens, and so the point at which a context draws the end of the text, the same.
    command: process.Command = [
        arm.build.bin / "test-thread-safety",
        "-m",
        synth.ensure(model),
        *_THREADED,
        "--seed",
        "1",
    ]
    completed = process.run(command, env=arm.env(**FEW_THREADS), timeout=TIMEOUT_SECONDS)
    finished = set(re.findall(r"Model \d+/\d+, Context \d+/\d+", completed.stdout + completed.stderr))
    return Outcome(len(finished), [process.describe_failure(completed)] if completed.returncode else [])


def _run_archs(arm: Arm, pattern: str) -> CompletedProcess[str]:
    # Every process gives its temporary files the same names.
    with tempfile.TemporaryDirectory() as scratch:
        command: process.Command = [
            arm.build.bin / "test-llama-archs",
            "--seed",
            "1",
            "--backend",
            device(arm.build),
            "--arch",
            pattern,
        ]
        return process.run(command, env=arm.env(**FEW_THREADS, TMPDIR=scratch), timeout=TIMEOUT_SECONDS)


def _rows(completed: CompletedProcess[str]) -> dict[str, str]:
    """The verdicts of each architecture, device and configuration."""
    found = _ROW.findall(_COLOUR.sub("", completed.stdout))
    return {" ".join(name.replace("|", " ").split()): " ".join(verdicts.split()) for name, verdicts in found}
