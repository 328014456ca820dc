"""What became of each row between two runs, whose machine may have changed its speed in between."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.measure import stats
from harness.measure.stats import Speedup, Times

Arms = tuple[Times, Times]
"""A row's legacy and patched times, in the order of their rounds."""


@dataclass(frozen=True)
class Change:
    """The later run's speed over the earlier one's, in the `patched` and the `legacy` arm.

    `gain` compares the runs' own ratios, round by round, so that no drift of the machine is in it.
    """

    patched: Speedup
    legacy: Speedup | None
    gain: Speedup | None

    @property
    def is_drift(self) -> bool:
        """Whether the patched arm lost a little, and no more than the legacy arm did."""
        small_loss = self.patched.is_regression and not self.patched.may_be_large_loss
        return small_loss and self.gain is not None and self.gain.interval[1] >= 1

    @property
    def verdict(self) -> str:
        return "drift" if self.is_drift else self.patched.verdict

    @property
    def problem(self) -> str | None:
        speed = f"it runs at {self.patched.ratio:.3f} of the baseline's speed"
        if self.patched.is_regression and not self.is_drift:
            return f"a regression: {speed}"
        if self.patched.may_be_large_loss:
            return f"a loss of {stats.LARGE_LOSS:.0%} cannot be ruled out: {speed}. Add samples to both files"
        return None


def between(rows: Sequence[tuple[Arms, Arms]]) -> list[Change | None]:
    """Compare each row's earlier and later arms. None unless the patched arm has two samples in each."""
    legacy, patched = (stats.speedups([(before[arm], after[arm]) for before, after in rows]) for arm in (0, 1))
    gains = stats.speedups([(_relative(before), _relative(after)) for before, after in rows])
    return [Change(ours, *others) if ours else None for ours, *others in zip(patched, legacy, gains, strict=True)]


def _relative(arms: Arms) -> Times:
    return [patched / legacy for legacy, patched in zip(*arms, strict=False)]
