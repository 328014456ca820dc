"""Runs checks side by side, and gathers their results."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from harness.build import gpu
from harness.console import note
from harness.errors import CheckFailed

T = TypeVar("T")

TIMEOUT_SECONDS = 900
# Many children run at once, so each keeps to few threads, and they sleep while they wait.
FEW_THREADS = {"OMP_THREAD_LIMIT": "2", "OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Outcome:
    """What a check found. It passes if it ran a case and has no problem."""

    cases: int
    problems: list[str]
    summary: str = ""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckResult:
    """One check in one arm. `seconds` includes any wait for the runs that it reads.

    The `figures` are numbers. Those of a failed check need not be finite.
    """

    name: str
    arm: str
    passed: bool
    cases: int
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


def label(name: str, arm: str) -> str:
    """How messages and `--row` name a check."""
    return f"{name} ({arm})"


class Pool:
    """Work starts in the order in which it is added, so it may wait for any that was added before it.

    With `rows`, it runs only the checks whose label, `NAME (ARM)`, holds one of them.
    """

    _QUOTED_PROBLEMS = 6
    _NAMED_PROBLEMS = 40

    def __init__(self, rows: Sequence[str] = ()) -> None:
        self._rows = rows
        self._unmatched = set(rows)
        self._executor = ThreadPoolExecutor(gpu.processes_at_once())
        self._checks: list[Future[CheckResult]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Add work that later checks read."""
        return self._executor.submit(work)

    def wants(self, name: str, arm: str) -> bool:
        """Whether a check was chosen."""
        matches = {row for row in self._rows if row in label(name, arm)}
        self._unmatched -= matches
        return bool(matches) or not self._rows

    def unmatched(self) -> list[str]:
        """The `rows` that have chosen no check."""
        return sorted(self._unmatched)

    def check(self, name: str, arm: str, work: Callable[[], Outcome]) -> None:
        """Add a check. A crash or a hang fails it, and the others go on."""
        if self.wants(name, arm):
            self._checks.append(self._executor.submit(self._judge, name, arm, work))

    def drain(self) -> None:
        """Wait for the checks that were added so far."""
        wait(self._checks)

    def results(self) -> list[CheckResult]:
        """Wait for every check."""
        return [check.result() for check in self._checks]

    def _judge(self, name: str, arm: str, work: Callable[[], Outcome]) -> CheckResult:
        start = time.monotonic()
        try:
            outcome = work()
        except CheckFailed as error:
            outcome = Outcome(0, [str(error)])
        seconds = round(time.monotonic() - start, 1)
        problems = outcome.problems or ([] if outcome.cases else ["no case ran"])
        lines = problems[: self._QUOTED_PROBLEMS] or [outcome.summary]
        if rest := problems[self._QUOTED_PROBLEMS :]:
            # Which cases fail says much of why.
            step = -(-len(rest) // self._NAMED_PROBLEMS)
            lines.append(f"and {len(rest)} more{', among them' if step > 1 else ''}:")
            lines += [f"  {problem.splitlines()[0].partition(': ')[0]}" for problem in rest[::step]]
        note(f"{'FAILED' if problems else 'passed'}: {name}, {arm} ({seconds} s)")
        return CheckResult(name, arm, not problems, outcome.cases, "\n".join(lines), outcome.figures, seconds)
