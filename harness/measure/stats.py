"""The speed-ups of a run's rows, and their verdicts. The chance of a false verdict is that of the whole run.

Each verdict is one of Welch's tests on the logarithms of the times. tests/measure/test_error_rates.py simulates them.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import scipy  # Its submodules load on first use, so other commands start without them.

Times = Sequence[float]

ALPHA = 0.05
MARGIN = 0.02
"""A smaller loss is no regression, however sure it is."""
LARGE_LOSS = 0.10
"""The gate fails a row that cannot rule this out."""
PRECISION = 0.025
"""A row whose interval reaches further than this to either side is sampled again."""

# An outlier is this far from its arm's median, both in robust standard deviations and as a share of the time.
_OUTLIER_DEVIATIONS = 4
_OUTLIER_SHARE = 0.08
_MAD_TO_DEVIATION = 1.4826
_FEW = 4


@dataclass(frozen=True)
class Speedup:
    """A ratio above 1 is faster. `logs` are those of both arms' times, less the `outliers`.

    `is_doubtful` says that more samples could still show a regression, or make the row fit for the gate.
    """

    logs: tuple[Times, Times]
    outliers: int
    ratio: float
    verdict: Literal["same", "faster", "slower", "too noisy"]
    is_regression: bool
    is_outside_margin: bool
    may_be_large_loss: bool
    is_doubtful: bool

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of this row alone."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of samples that are all equal
            low, high = scipy.stats.ttest_ind(*self.logs, equal_var=False).confidence_interval(1 - ALPHA)
        return math.exp(low), math.exp(high)


def typical_logs(reference: Times, candidate: Times) -> tuple[Times, Times]:
    """The logarithms of both arms' times, less the outliers, which are always fewer than half of an arm's.

    The arms share one measure of spread, so that a few samples are enough for it.
    """
    arms = [list(map(math.log, times)) for times in (reference, candidate)]
    middles = list(map(statistics.median, arms))
    spread = statistics.median(
        abs(value - middle) for logs, middle in zip(arms, middles, strict=True) for value in logs
    )
    limit = max(_OUTLIER_SHARE, _OUTLIER_DEVIATIONS * _MAD_TO_DEVIATION * spread)

    def typical(logs: Times, middle: float) -> Times:
        near = [value for value in logs if abs(value - middle) <= limit]
        return near if 2 * len(near) > len(logs) else logs

    return typical(arms[0], middles[0]), typical(arms[1], middles[1])


def speedups(pairs: Sequence[tuple[Times, Times]]) -> list[Speedup | None]:
    """Judge the reference and the candidate times of all rows of one run. None unless each has two samples."""
    logs = {row: typical_logs(*pair) for row, pair in enumerate(pairs) if min(map(len, pair)) > 1}
    if not logs:
        return [None] * len(pairs)
    reference, candidate = (np.array([_moments(pair[arm]) for pair in logs.values()]).T for arm in (0, 1))
    ratios = np.exp(reference[0] - candidate[0])

    # The chance of so low a ratio, were the true one each of these.
    bounds = np.broadcast_arrays(1 - LARGE_LOSS, 1 - MARGIN, 1, 1 + MARGIN, ratios * (1 + PRECISION))
    with np.errstate(divide="ignore", invalid="ignore"):  # Samples may all be equal.
        shifted = (reference[0] - np.log(bounds), *reference[1:])
        tests = scipy.stats.ttest_ind_from_stats(*shifted, *candidate, equal_var=False, alternative="less")
    large_loss, loss, equal, gain, precise = np.nan_to_num(tests.pvalue, nan=0.5)

    # A label need not be as sure as a failure. Between equal arms, either errs in at most ALPHA of all runs.
    differs = scipy.stats.false_discovery_control(2 * np.minimum(equal, 1 - equal)) < ALPHA
    same = np.maximum(1 - loss, gain) < ALPHA / 2
    regression, surprise = (chance < ALPHA / 2 / len(logs) for chance in (loss, 1 - gain))
    # On a noisy machine some rows look steady by luck, so the typical row has to be precise too.
    wide = np.maximum(precise, np.median(precise)) > ALPHA / 2

    # Two stalls among three samples would pass for the rule, and the third for the outlier.
    outliers = np.array([sum(map(len, pairs[row])) for row in logs]) - reference[2] - candidate[2]
    thin = (outliers > 0) & (np.minimum(reference[2], candidate[2]) < _FEW)
    doubtful = thin | ~regression & (wide | (ratios < 1 - MARGIN))

    found = {
        row: Speedup(
            logs[row],
            outliers=int(outliers[i]),
            ratio=float(ratios[i]),
            verdict="same" if same[i] else "too noisy" if not differs[i] else "faster" if ratios[i] > 1 else "slower",
            is_regression=bool(regression[i]),
            is_outside_margin=bool(regression[i] or surprise[i]),
            may_be_large_loss=bool(1 - large_loss[i] >= ALPHA),
            is_doubtful=bool(doubtful[i]),
        )
        for i, row in enumerate(logs)
    }
    return [found.get(row) for row in range(len(pairs))]


def speedup(reference: Times, candidate: Times) -> Speedup | None:
    """A comparison that stands alone."""
    return speedups([(reference, candidate)])[0]


def _moments(values: Times) -> tuple[float, float, int]:
    mean = statistics.fmean(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1), len(values)
