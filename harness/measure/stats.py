"""The speed-up of one arm over another, with its interval and verdict."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import scipy  # Its submodules load on first use, so other commands start without them.

CONFIDENCE = 0.95
MARGIN = 0.02


@dataclass(frozen=True)
class Speedup:
    """Above 1 is faster. The bounds are those of the confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low >= 1 - MARGIN and self.high <= 1 + MARGIN:
            return "same"
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "too noisy"

    @property
    def is_regression(self) -> bool:
        return self.verdict == "slower" and self.ratio < 1 - MARGIN

    @property
    def is_outside_margin(self) -> bool:
        return self.low > 1 + MARGIN or self.high < 1 - MARGIN


def speedup(reference: Sequence[float], candidate: Sequence[float]) -> Speedup | None:
    """Welch's interval on the logarithms of two sets of times. None unless each has two samples."""
    if min(len(reference), len(candidate)) < 2:
        return None
    logs = [[math.log(time) for time in times] for times in (reference, candidate)]
    difference = statistics.fmean(logs[0]) - statistics.fmean(logs[1])
    variances = [statistics.variance(values) / len(values) for values in logs]
    half_width = 0.0
    if total := sum(variances):
        freedom = total**2 / sum(v**2 / (len(values) - 1) for v, values in zip(variances, logs, strict=True))
        half_width = scipy.special.stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(total)
    return Speedup(math.exp(difference), math.exp(difference - half_width), math.exp(difference + half_width))
