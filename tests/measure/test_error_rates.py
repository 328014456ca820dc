"""How often `ab` and the gate are wrong, in seeded simulations of a machine with 2% of noise."""

import numpy as np
import pytest

from harness.measure import ab, changes, stats

NOISE = 0.02
FIRST_SAMPLES = 3
SHAPE = (2, ab.MAX_SAMPLES)


def normal(random, rows):
    return random.normal(0, NOISE, (rows, *SHAPE))


def heavy_tails(random, rows):
    """Student's t with three degrees of freedom, and one process in 50 that takes up to twice as long."""
    size = (rows, *SHAPE)
    stalls = (random.random(size) < 0.02) * np.log(random.uniform(1.2, 2, size))
    return random.standard_t(3, size) * NOISE / np.sqrt(3) + stalls


def drift(random, rows):
    """Besides, each run's machine is up to 1% off, and swings by 1.5% more while a row's arms take turns."""
    turn = np.arange(ab.MAX_SAMPLES)
    process = np.stack([2 * turn + turn % 2, 2 * turn + 1 - turn % 2])
    swing = 0.015 * np.sin(random.uniform(0, 2 * np.pi, (rows, 1, 1)) + process / 8)
    return heavy_tails(random, rows) + swing + random.uniform(-0.01, 0.01)


def run_ab(logs):
    """The samples that `ab` takes of each row, and its verdicts on them."""
    times, counts = np.exp(logs).tolist(), np.full(len(logs), FIRST_SAMPLES)
    while True:
        taken = [(legacy[:count], patched[:count]) for (legacy, patched), count in zip(times, counts, strict=True)]
        found = stats.speedups(taken)
        wanted = [
            ab.samples_wanted(speedup, count, ab.MAX_SAMPLES) for speedup, count in zip(found, counts, strict=True)
        ]
        if wanted == list(counts):
            return taken, found
        counts = wanted


def failures(noise, rows, runs, loss=1.0):
    """The share of runs that `ab` fails, and the gate, when the first row's patched arm takes `loss` times as long."""
    random, failed = np.random.default_rng(rows), []
    baseline, _ = run_ab(noise(random, rows))
    for _ in range(runs):
        logs = noise(random, rows)
        logs[0, 1] += np.log(loss)
        candidate, found = run_ab(logs)
        gated = changes.between(list(zip(baseline, candidate, strict=True)))
        judged = slice(None) if loss == 1 else slice(1)
        failed.append([any(s.is_regression for s in found[judged]), any(c.problem for c in gated[judged])])
        baseline = candidate if loss == 1 else run_ab(noise(random, rows))[0]
    return np.mean(failed, axis=0)


@pytest.mark.parametrize("noise", [normal, heavy_tails, drift])
@pytest.mark.parametrize(("rows", "runs"), [(1, 200), (34, 60), (300, 40)])
def test_equal_arms_fail_at_most_one_run_in_twenty(noise, rows, runs):
    assert max(failures(noise, rows, runs)) <= 0.05


@pytest.mark.parametrize("noise", [normal, heavy_tails, drift])
def test_a_loss_of_a_tenth_on_one_row_of_34_is_found_in_nineteen_runs_of_twenty(noise):
    assert min(failures(noise, 34, 60, loss=1 / 0.9)) >= 0.95
