"""Drives `decode-logits` (harness/native/decode-logits.cpp)."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from harness import process
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Pool
from harness.check.trial import Array
from harness.errors import CheckFailed
from harness.execute.arms import Arm

K = TypeVar("K")

# A decode waits for the GPU at every step. Beside another process each wait would cost a time slice.
_GPU = threading.Lock()
_FAR = 0.1  # several times what rounding does to a token's logits


@dataclass(frozen=True)
class Schedule:
    """How many sequences decode how many steps. With `churn` they come and go, and are copied and restarted."""

    seqs: int
    steps: int
    churn: bool = False


@dataclass(frozen=True)
class Run:
    """One model on one schedule. The logits go to `out`, if there is one, and the products' inputs to `inputs`.

    `options` are more of the driver's flags.
    """

    model: Path
    schedule: Schedule
    lora: Path | None = None
    out: Path | None = None
    options: tuple[str | Path, ...] = ()
    inputs: Path | None = None


@dataclass(frozen=True)
class Decoded:
    """How many tokens a run decoded, and how many of their logits are NaN or infinite."""

    tokens: int
    non_finite: int
    out: Path | None
    inputs: Path | None = None
    pipelined: bool = False


def command(arm: Arm, device: str, runs: Sequence[Run]) -> list[str | Path]:
    """One process for all the runs, which starts CUDA only once."""
    words: list[str | Path] = [arm.build.bin / "decode-logits", "--device", device]
    for run in runs:
        words += ["--model", run.model, "--seqs", str(run.schedule.seqs), "--steps", str(run.schedule.steps)]
        words += ["--churn"] if run.schedule.churn else []
        words += ["--lora", run.lora] if run.lora else []
        words += ["--out", run.out] if run.out else []
        words += ["--inputs", run.inputs] if run.inputs else []
        words += [*run.options, "--next"]
    return words[:-1]


def decode(arm: Arm, device: str, runs: Sequence[Run], env: Mapping[str, str] | None = None) -> list[Decoded]:
    """Do the runs in an arm, on a device."""
    done, failure = _attempt(arm, device, runs, env or {})
    if failure:
        raise failure
    return done


class Batch(Generic[K]):
    """Runs that share a process in the background. One that crashes fails alone, and a new process does the rest."""

    def __init__(
        self, pool: Pool, arm: Arm, device: str, runs: Mapping[K, Run], env: Mapping[str, str] | None = None
    ) -> None:
        def work() -> dict[K, Decoded | CheckFailed]:
            results: list[Decoded | CheckFailed] = []
            while rest := list(runs.values())[len(results) :]:
                done, failure = _attempt(arm, device, rest, env or {})
                results += [*done, failure] if failure else done
            return dict(zip(runs, results, strict=True))

        self._results: Future[dict[K, Decoded | CheckFailed]] = pool.start(work)

    def __getitem__(self, key: K) -> Decoded:
        """Wait for a run."""
        result = self._results.result()[key]
        if isinstance(result, CheckFailed):
            raise result
        return result


def distance(actual: Decoded, reference: Decoded) -> float:
    """The RMS difference of all the logits, over the reference's RMS."""
    return file_distance(actual.out, reference.out)


def file_distance(actual: Path | None, reference: Path | None) -> float:
    """The same for any two files of F32. Files of different lengths are infinitely far apart."""
    assert actual and reference
    a, b = (np.fromfile(path, np.float32).astype(np.float64) for path in (actual, reference))
    return float(np.sqrt(np.sum((a - b) ** 2) / np.sum(b**2))) if a.size == b.size > 0 else np.inf


def logits(decoded: Decoded) -> Array:
    """One row for each token."""
    assert decoded.out
    return np.memmap(decoded.out, np.float32, "r").reshape(decoded.tokens, -1)


def locate(actual: Decoded, reference: Decoded) -> str:
    """Whether a distance comes from all tokens or from a few, and from which."""
    a, b = logits(actual), logits(reference)
    apart = np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)
    far = np.flatnonzero(~(apart <= _FAR))
    text = (
        f"by token, the first is {apart[0]:.3g} off, the median {np.median(apart):.3g} and the worst {apart.max():.3g}"
    )
    return f"{text}; {len(far)} of {len(apart)} are over {_FAR}{f', from {far[:8].tolist()} on' if len(far) else ''}"


def _attempt(
    arm: Arm, device: str, runs: Sequence[Run], env: Mapping[str, str]
) -> tuple[list[Decoded], CheckFailed | None]:
    """The runs before the first that failed, and its failure."""
    with nullcontext() if device == "CPU" else _GPU:
        completed = process.run(
            command(arm, device, runs), env=arm.env(**{**FEW_THREADS, **env}), timeout=TIMEOUT_SECONDS
        )
    lines = [json.loads(line) for line in completed.stdout.splitlines() if line.startswith("{")]
    done = [
        Decoded(line["tokens"], line["non_finite"], run.out, run.inputs, line["pipelined"])
        for line, run in zip(lines, runs, strict=False)
    ]
    if completed.returncode == 0 and len(done) == len(runs):
        return done, None
    done = done[: len(runs) - 1]
    last = runs[len(done)]
    where = f"{last.model.name}, {last.schedule.seqs} sequence(s), {arm.name} arm, {device}"
    return done, CheckFailed(f"{where}: {process.describe_failure(completed)}")
