import numpy as np
import pytest
import scipy.stats

from harness.measure.stats import Speedup, speedup


def test_the_interval_is_welchs_on_the_logarithms():
    reference, candidate = [10.1, 10.4, 9.7, 10.0, 10.9], [5.2, 5.1, 5.3]
    expected = scipy.stats.ttest_ind(np.log(reference), np.log(candidate), equal_var=False).confidence_interval()
    found = speedup(reference, candidate)
    assert [found.low, found.high] == pytest.approx(np.exp(expected))


def test_the_interval_covers_the_true_ratio_95_times_in_100():
    random = np.random.default_rng(0)
    found = [speedup(3 * random.lognormal(0, 0.02, 4), random.lognormal(0, 0.01, 4)) for _ in range(2000)]
    assert 0.94 < np.mean([one.low < 3 < one.high for one in found]) < 0.98


def test_equal_samples_and_too_few():
    assert speedup([2, 2], [2, 2]) == Speedup(1, 1, 1)
    assert speedup([2, 2], [1]) is None


@pytest.mark.parametrize(
    ("found", "verdict", "regression"),
    [
        (Speedup(1.0, 0.99, 1.01), "same", False),
        (Speedup(0.99, 0.985, 0.995), "same", False),
        (Speedup(1.03, 1.01, 1.05), "faster", False),
        (Speedup(0.985, 0.975, 0.995), "slower", False),
        (Speedup(0.95, 0.91, 0.99), "slower", True),
        (Speedup(0.95, 0.85, 1.05), "too noisy", False),
    ],
)
def test_verdicts(found, verdict, regression):
    assert (found.verdict, found.is_regression) == (verdict, regression)
