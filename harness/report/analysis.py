"""What a result's samples say."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from harness.check.pool import CheckResult
from harness.execute import trace
from harness.execute.arms import LEGACY, PATCHED
from harness.measure import stats
from harness.measure.result import ALL_LEGACY, STOCK, Check, Result, Row
from harness.measure.stats import Speedup


class _Comparisons:
    """A row's verdict depends on those of the whole result."""

    def __init__(self, result: Result) -> None:
        self._rows = result.rows
        self._found: dict[tuple[str, str], dict[str, Speedup | None]] = {}

    def of(self, row: Row, reference: str, arm: str) -> Speedup | None:
        if (reference, arm) not in self._found:
            speedups = stats.speedups([(each.times(reference), each.times(arm)) for each in self._rows])
            self._found[reference, arm] = dict(zip((each.name for each in self._rows), speedups, strict=True))
        return self._found[reference, arm][row.name]


@dataclass(frozen=True)
class Findings:
    """One row of a result."""

    result: Result
    row: Row
    _comparisons: _Comparisons

    def arms(self) -> list[str]:
        """Those that have the row, in the order in which they are timed."""
        return [arm for arm in (STOCK, ALL_LEGACY, LEGACY, *self.result.steps, PATCHED) if arm in self.row.samples]

    def times(self, arm: str) -> list[float]:
        return self.row.times(arm)

    def ns(self, arm: str) -> float | None:
        """The geometric mean of an arm's times, less the outliers."""
        if speedup := self.speedup(PATCHED if arm == LEGACY else arm):
            return math.exp(statistics.fmean(speedup.logs[arm != LEGACY]))
        return statistics.geometric_mean(times) if (times := self.times(arm)) else None

    def rate(self, arm: str) -> float | None:
        return 1e9 / ns if (ns := self.ns(arm)) else None

    def reference(self, arm: str) -> str:
        """The arm that `arm` is compared with."""
        return ALL_LEGACY if arm == STOCK and ALL_LEGACY in self.row.samples else LEGACY

    def speedup(self, arm: str = PATCHED, over: str | None = None) -> Speedup | None:
        return self._comparisons.of(self.row, over or self.reference(arm), arm)

    def verdict(self, arm: str = PATCHED) -> str:
        """The verdict of the interval, or the reason why the row has none."""
        traces = [self.row.unproven.get(name) for name in (arm, self.reference(arm)) if name != STOCK]
        speedup = self.speedup(arm)
        if self.row.error or not all(check.passed for check in self.result.checks):
            return "failed"
        if self.result.conditions.gpu is None:
            return "no verdict"
        if speedup is None:
            return "incomplete"
        if any(violations != [] for violations in traces):
            return "unproven"
        return speedup.verdict if self.result.checks else "unchecked"

    def bandwidth_share(self, arm: str) -> float | None:
        """The bytes that the row must move, a second, over those of a device copy."""
        bandwidth, rate = self._limit("copy_bandwidth"), self.rate(arm)
        return self.row.bytes * rate / bandwidth if self.row.bytes and bandwidth and rate else None

    def limit_ns(self) -> float | None:
        """The longer of an empty launch and the row's bytes at the speed of a copy."""
        bandwidth, launch = self._limit("copy_bandwidth"), self._limit("launch_ns")
        return max(launch, 1e9 * self.row.bytes / bandwidth) if self.row.bytes and bandwidth and launch else None

    def peak_memory(self, arm: str) -> int | None:
        return max((s.peak_memory for s in self.row.samples.get(arm, []) if s.peak_memory), default=None)

    def patches_seen(self) -> list[str]:
        """The flipped patches that launched a kernel in the patched arm."""
        launched = self.row.kernels.get(PATCHED, {})
        flipped = sorted(self.result.flipped.items())
        return [patch for patch, kernels in flipped if any(trace.ran(kernel, launched) for kernel in kernels)]

    def is_complete(self) -> bool:
        return all(len(samples) >= self.row.wanted for samples in self.row.samples.values())

    def problems(self) -> list[str]:
        found = [self.row.error] if self.row.error else []
        found += [violation for arm in self.arms() for violation in self.row.unproven.get(arm, ())]
        if self.result.conditions.gpu is not None:
            if (patched := self.speedup()) and patched.is_regression:
                found.append(f"a regression: the patched arm runs at {patched.ratio:.3f} of the legacy arm's speed")
            if (stock := self.speedup(STOCK)) and stock.is_outside_margin:
                found.append(f"the stock build runs at {stock.ratio:.3f} of the speed of the pin's paths in ours")
        return found

    def _limit(self, name: str) -> float | None:
        """A limit, as measured in the runs that took this row's samples."""
        runs = {sample.run for samples in self.row.samples.values() for sample in samples}
        values: list[float] = [value for run in runs if (value := getattr(self.result.runs[run], name))]
        return statistics.fmean(values) if values else None


def findings(result: Result) -> list[Findings]:
    comparisons = _Comparisons(result)
    return [Findings(result, row, comparisons) for row in result.rows]


def failed_checks(checks: Sequence[Check | CheckResult]) -> list[str]:
    return [f"check {c.name} failed in the {c.arm} arm: {c.detail}" for c in checks if not c.passed]


def failures(result: Result) -> list[str]:
    """Everything that fails the run. Rows that share a problem share a line."""
    found = failed_checks(result.checks)
    if not any(run.copy_bandwidth for run in result.runs):
        found += [f"the limits could not be measured: {run.limits_error}" for run in result.runs if run.limits_error]
    rows_of: dict[str, list[str]] = {}
    for row in findings(result):
        for problem in row.problems():
            rows_of.setdefault(problem, []).append(row.row.name)
    return found + [f"{'; '.join(rows)}: {problem}" for problem, rows in rows_of.items()]
