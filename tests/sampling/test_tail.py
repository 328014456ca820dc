"""TOP_K and ggml_sample_tail on given logits, against NumPy."""

import sys
from pathlib import Path

import numpy as np
import pytest

from harness import process
from harness.check import backend_ops
from harness.execute import arms
from harness.execute.workers import python_path
from harness.source.series import Selection

from . import reference

DRAWS = 300


def settings(top_k, top_p=1.0, min_p=0.0, temp=1.0, uniform=0.5):
    return [top_k, top_p if top_p < 1 else 2, np.log(min_p) if min_p else -5e37, temp, uniform]


@pytest.fixture
def sample(target, tmp_path):
    """The ids, the logits and the token of each row."""

    def run(logits, rows, k):
        np.save(tmp_path / "logits.npy", np.asarray(logits, np.float32))
        np.save(tmp_path / "settings.npy", np.asarray(rows, np.float32))
        worker = [sys.executable, Path(__file__).with_name("tail_worker.py")]
        command = [*worker, target.build.bin, arms.device(target.build), str(k), tmp_path]
        process.output(command, "sample", env=target.env() | python_path())
        assert not target.emulator or target.launches() == [["TOP_K", "PLANNED"]]
        result = np.load(tmp_path / "result.npy")
        return result[:, :k].astype(int), result[:, k:-1], result[:, -1].astype(int)

    return run


@pytest.mark.parametrize("k", [1, 40, 1024])
def test_each_row_follows_its_own_settings_and_ties_go_to_the_lower_id(sample, k):
    random = np.random.default_rng(k)
    logits = random.uniform(-30, -20, (48, 3001)).astype(np.float32)
    chosen = []
    for row, values in enumerate(logits):
        # The CPU's TOP_K may cut a tie anywhere, so ties lie within the top k.
        best = random.normal(0, 2, k)
        values[random.choice(len(values), k, replace=False)] = best.round() if row % 2 else best
        filters = {"top_p": random.choice([1, random.random()]), "min_p": random.choice([0, random.random() / 4])}
        chosen.append({"top_k": random.integers(1, k + 1), "temp": random.uniform(0.2, 2), **filters})
    uniforms = random.random(len(logits))
    found = sample(logits, [settings(**c, uniform=u) for c, u in zip(chosen, uniforms, strict=True)], k)

    for values, chain, uniform, ids, kept, token in zip(logits, chosen, uniforms, *found, strict=True):
        expected, probabilities = reference.candidates(values, **chain)
        np.testing.assert_array_equal(ids, np.argsort(-values, kind="stable")[:k])
        np.testing.assert_array_equal(kept, [*values[expected], *[-np.inf] * (k - len(expected))])
        assert token == expected[np.searchsorted(probabilities.cumsum(), uniform)]


def test_a_row_of_nan_does_not_disturb_its_neighbours(sample):
    logits = np.full((4, 500), -np.inf)
    logits[0], logits[1, 7], logits[3, 9] = np.nan, -3, np.inf
    *_, tokens = sample(logits, [settings(40, 0.95, 0.05, 0.8, uniform=1)] * 4, 40)
    assert all(0 <= token < 500 for token in tokens)
    assert tokens[[1, 3]].tolist() == [7, 9]


@pytest.mark.parametrize("k", [2, 40])
def test_top_k_2_of_a_half_and_two_quarters_never_draws_the_second_quarter(sample, k):
    logits = np.tile([*np.log([0.5, 0.25, 0.25]), *[-np.inf] * 61], (DRAWS, 1))
    *_, tokens = sample(logits, [settings(2, uniform=u) for u in (np.arange(DRAWS) + 0.5) / DRAWS], k)
    assert np.bincount(tokens).tolist() == [2 * DRAWS // 3, DRAWS // 3]


def test_extreme_settings_draw_a_token_that_was_kept(sample):
    rows = [
        settings(top_k, top_p, temp=temp, uniform=uniform)
        for top_k in (1, 1000, 1024)
        for top_p in (1e-30, 0.9999999, 1)
        for temp in (1e-30, 1, 1e30)
        for uniform in (1e-30, 0.9999999, 1)
    ]
    logits = np.random.default_rng(0).normal(0, 4, (len(rows), 2000))
    ids, kept, tokens = sample(logits, rows, 1024)
    assert np.isfinite(kept[ids == tokens[:, None]]).tolist() == [True] * len(rows)
    greedy = [row[0] == 1 or 1e-30 in row[1:] for row in rows]
    np.testing.assert_array_equal(tokens[greedy], logits.argmax(axis=1)[greedy])


@pytest.mark.parametrize("target", ["emulated-32", "emulated-64"], indirect=True)
def test_the_kernel_gives_the_bytes_of_the_ops_that_it_replaces(target):
    command = backend_ops.command(arms.patched(target.build), Selection("SAMPLE_TAIL", "small=1"))
    outcome = backend_ops.judge(process.run(command, env=target.env()))
    assert (outcome.cases, outcome.problems) == (18, [])
    assert target.launches() == [["TOP_K", "PLANNED"]] * 18
