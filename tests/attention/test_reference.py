"""The references against values that can be worked out by hand."""

import numpy as np
from numpy.testing import assert_allclose

from harness.attention import reference


def test_exact_weighs_values_by_the_softmax_of_what_is_visible():
    q, k, v = np.ones((1, 3, 1)), np.log([[1.0], [3.0]]), np.array([[4.0], [8.0]])
    mask = np.array([[0, 0], [0, -np.inf], [-np.inf, -np.inf]])
    assert_allclose(reference.exact(q, k, v, mask)[0, :, 0], [7, 4, 0])


def test_pool_repeats_the_means_of_tiles():
    v = np.arange(8.0).reshape(2, 4)
    pooled = reference.pool(np.ones((1, 2, 4)), np.ones((2, 4)), v, n_rows=1, n_channels=2)
    assert_allclose(pooled[0], [[2.5, 2.5, 4.5, 4.5]] * 2)


def test_refine_ranks_by_mean_and_spread_and_pools_the_rest():
    q, k, v = np.ones((1, 1, 1)), np.array([[1.0], [1.0], [-4.0], [4.0]]), np.array([[1.0], [3.0], [10.0], [10.0]])
    assert_allclose(reference.refine(q, k, v, n_rows=2, block=2, spread=0), 2)
    assert_allclose(reference.refine(q, k, v, n_rows=2, block=2), 10)
    # The first block's keys are equal, so its pooled row stands for it without loss.
    assert_allclose(reference.refine(q, k, v, n_rows=2, block=2, pooled=True), reference.exact(q, k, v))


def test_refine_keeps_the_first_block_and_the_window_on_top_of_the_budget():
    k, mask = np.array([[0, 1e-9, 0, 2e-9, 0, 0, 0, 0]]).T, np.array([[0] * 7 + [-np.inf]])
    weights = reference.refine(np.ones((1, 1, 1)), k, np.eye(8), mask, n_rows=1, window=2)
    assert_allclose(weights[0, 0], np.array([1, 0, 0, 1, 0, 1, 1, 0]) / 4)


def test_sketch_takes_the_rows_above_the_mean_of_the_widest_block():
    q, k = np.ones((1, 1, 1)), np.array([[1.0, 1.5, 1, 1.5, 4, -4, -4, 4]]).T
    assert_allclose(reference.sketch(q, k, np.eye(8), n_rows=2, block=2)[0, 0], np.array([0, 0, 0, 0, 1, 0, 0, 1]) / 2)
    assert (reference.sketch(q, k, np.eye(8), n_rows=2, block=2, spread=0)[0, 0] > 0).tolist() == [1, 1] + [0] * 6


def test_each_hand_of_sketch_selects_its_own_share():
    k = np.zeros((128, 1))
    k[[0, 2, 4, 1, 3]] = np.array([[5, 4, 3, 2, 1]]).T
    weights = reference.sketch(np.ones((1, 1, 1)), k, np.eye(128), n_rows=4, block=1)
    assert np.flatnonzero(weights).tolist() == [0, 1, 2, 3]
