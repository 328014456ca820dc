"""Drives `decode-logits` (harness/native/decode-logits.cpp)."""

import json
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS
from harness.errors import CheckFailed
from harness.measure.arms import Arm

# A decode waits for the GPU at every step. Beside another process each wait would cost a time slice.
_GPU = threading.Lock()


@dataclass(frozen=True)
class Schedule:
    """How many sequences decode how many steps. With `churn` they come and go, and are copied and restarted."""

    seqs: int
    steps: int
    churn: bool = False


@dataclass(frozen=True)
class Run:
    """One model on one schedule. The logits go to `out`, if there is one."""

    model: Path
    schedule: Schedule
    lora: Path | None = None
    out: Path | None = None


@dataclass(frozen=True)
class Decoded:
    """How many tokens a run decoded, and how many of their logits are NaN or infinite."""

    tokens: int
    non_finite: int
    out: Path | None


def command(arm: Arm, device: str, runs: Sequence[Run]) -> list[str | Path]:
    """One process for all the runs, which starts CUDA only once."""
    words: list[str | Path] = [arm.build.bin / "decode-logits", "--device", device]
    for run in runs:
        words += ["--model", run.model, "--seqs", str(run.schedule.seqs), "--steps", str(run.schedule.steps)]
        words += ["--churn"] if run.schedule.churn else []
        words += ["--lora", run.lora] if run.lora else []
        words += ["--out", run.out] if run.out else []
        words += ["--next"]
    return words[:-1]


def decode(arm: Arm, device: str, runs: Sequence[Run], env: dict[str, str] | None = None) -> list[Decoded]:
    """Do the runs in an arm, on a device."""
    variables = arm.env(**FEW_THREADS, **env or {})
    with nullcontext() if device == "CPU" else _GPU:
        completed = process.run(command(arm, device, runs), env=variables, timeout=TIMEOUT_SECONDS)
    lines = [json.loads(line) for line in completed.stdout.splitlines() if line.startswith("{")]
    if completed.returncode != 0 or len(lines) != len(runs):
        last = runs[min(len(lines), len(runs) - 1)]
        where = f"{last.model.name}, {last.schedule.seqs} sequence(s), {arm.name} arm, {device}"
        raise CheckFailed(f"{where}: {process.describe_failure(completed)}")
    return [Decoded(line["tokens"], line["non_finite"], run.out) for line, run in zip(lines, runs, strict=True)]


def distance(actual: Decoded, reference: Decoded) -> float:
    """The RMS difference of all the logits, over the reference's RMS."""
    assert actual.out and reference.out
    a, b = (np.fromfile(path, np.float32).astype(np.float64) for path in (actual.out, reference.out))
    return float(np.sqrt(np.sum((a - b) ** 2) / np.sum(b**2)))
