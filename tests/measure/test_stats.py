import numpy as np
import pytest

from harness.measure.stats import speedup, speedups

STEADY = np.array([1000, 1001, 999, 1000])
LOOSE = np.array([980, 1020, 990, 1010])


def test_the_interval_covers_the_true_ratio_95_times_in_100():
    random = np.random.default_rng(0)
    found = speedups([(3 * random.lognormal(0, 0.02, 4), random.lognormal(0, 0.01, 4)) for _ in range(1000)])
    assert 0.94 < np.mean([one.interval[0] < 3 < one.interval[1] for one in found]) < 0.98


def test_equal_samples_and_too_few():
    same, twice = speedup([2, 2], [2, 2]), speedup([2, 2], [1, 1])
    assert (same.interval, same.verdict, twice.interval, twice.verdict) == ((1, 1), "same", (2, 2), "faster")
    assert speedup([2, 2], [1]) is None


@pytest.mark.parametrize(
    ("times", "verdict", "regression", "doubtful"),
    [
        (STEADY, "same", False, False),
        (STEADY * 1.01, "same", False, False),
        (STEADY * 0.97, "faster", False, False),
        (STEADY * 1.03, "slower", True, False),
        (LOOSE * 1.04, "slower", False, True),
        (LOOSE * 1.3, "slower", True, False),
        (LOOSE, "too noisy", False, True),
    ],
)
def test_verdicts(times, verdict, regression, doubtful):
    found = speedup(STEADY, times)
    assert (found.verdict, found.is_regression, found.is_doubtful) == (verdict, regression, doubtful)


@pytest.mark.parametrize("stall", [0.5, 2, 1000])
def test_one_outlier_hides_no_loss(stall):
    found = speedup(STEADY, STEADY * [1.3, 1.3, 1.3 * stall, 1.3])
    assert (found.is_regression, found.outliers, found.ratio) == (True, 1, pytest.approx(1 / 1.3, rel=1e-3))


def test_half_of_the_samples_are_never_outliers():
    found = speedup([1000] * 9, [1000, 1000, 2000, 2000])
    assert (found.outliers, found.verdict, found.may_be_large_loss) == (0, "too noisy", True)


def test_equal_arms_get_a_false_label_in_about_one_run_of_twenty_at_most():
    runs = np.random.default_rng(0).lognormal(0, 0.02, (200, 34, 2, 4)).tolist()
    assert np.mean([any(row.verdict in ("faster", "slower") for row in speedups(run)) for run in runs]) <= 0.05
