"""The real op against the NumPy references, on seeded random problems."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness.attention import reference
from harness.check.pool import FEW_THREADS
from harness.execute.ggml import GgmlError


class RealOp:
    def __init__(self, server):
        self.server = server
        self.versions = pickle.load(server.stdout)

    def __call__(self, version, q, k, v, mask=None, *, types=("f32", "f32", "f32"), **options):
        arrays = [q, k, v] if mask is None else [q, k, v, mask]
        pickle.dump((version, arrays, (*types, "f16"), options), self.server.stdin)
        self.server.stdin.flush()
        reply = pickle.load(self.server.stdout)
        if isinstance(reply, GgmlError):
            raise reply
        return reply


@pytest.fixture(scope="module")
def real(cpu_build):
    command = [sys.executable, Path(__file__).with_name("op_server.py"), cpu_build.bin]
    env = os.environ | cpu_build.env() | FEW_THREADS
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield RealOp(server)


def expected(function, q, k, v, mask=None, **options):
    """A reference, applied to each KV head of each batch entry."""
    result = np.empty((*q.shape[:3], v.shape[3]))
    group = q.shape[1] // k.shape[1]
    for batch, head in np.ndindex(len(q), k.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        masks = [] if mask is None else [mask[batch % len(mask), 0]]
        result[batch, heads] = function(
            q[batch, heads], k[batch % len(k), head], v[batch % len(v), head], *masks, **options
        )
    return result


def stored(random, type, *shape):
    """Random values that `type` holds without rounding."""
    if type != "q8_0":
        return random.standard_normal(shape).astype({"f16": np.float16, "f32": np.float32}[type])
    codes = np.clip(np.round(40 * random.standard_normal(shape)), -127, 127)
    codes[..., ::32] = random.choice([-127, 127], codes[..., ::32].shape)
    return (codes / 32).astype(np.float32)


def operands(random, types, n, d, queries):
    batch, kv_heads, group = (pick(random, *choices) for choices in ([1, 2], [1, 2], [1, 3, 4]))
    kv_batch, d_v = pick(random, 1, batch), pick(random, d, d, 2 * d)
    shapes = [(batch, kv_heads * group, queries, d), (kv_batch, kv_heads, n, d), (kv_batch, kv_heads, n, d_v)]
    return [stored(random, type, *shape) for type, shape in zip(types, shapes, strict=True)]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def divisor(random, number):
    return pick(random, *(each for each in range(1, number + 1) if number % each == 0))


def random_mask(random, batch, queries, n):
    """Causal, and at times with a hidden start, holes, a bias, or a query that sees nothing."""
    ends = random.integers(1, n + 1, (batch, 1, queries, 1))
    mask = np.where(np.arange(n) < ends, 0, -np.inf).astype(np.float16)
    for value in (-np.inf, -1.5):
        mask[(random.random(mask.shape) < pick(random, 0, 0.02)) & (mask == 0)] = value
    mask[..., : pick(random, 0, 0, 21)] = -np.inf
    return mask


def masked_problem(random, n, d, queries):
    types = (pick(random, "f16", "f32"), *[pick(random, "f16", "f32", "q8_0")] * 2)
    q, k, v = operands(random, types, n, d, queries)
    mask = pick(random, None, random_mask(random, pick(random, 1, len(q)), queries, n))
    return types, q, k, v, mask


def assert_close(actual, wanted, tolerance=2e-5):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * max(1, np.abs(wanted).max()))


def test_every_version_has_a_reference(real):
    assert {"pool", "refine", "sketch", "rotate"} <= set(real.versions) <= set(vars(reference))


@pytest.mark.parametrize("seed", range(40))
def test_pool(real, seed):
    random = np.random.default_rng(seed)
    n, d = pick(random, 6, 48, 64, 105), pick(random, 64, 128, 256)
    types = (pick(random, "f16", "f32"), *[pick(random, "f16", "f32")] * 2)
    q, k, v = operands(random, types, n, d, pick(random, 1, n))
    options = {"n_rows": divisor(random, n), "n_channels": divisor(random, d), "scale": 0.7}
    options = {name: value for name, value in options.items() if random.random() < 0.7}
    assert_close(real("pool", q, k, v, types=types, **options), expected(reference.pool, q, k, v, **options))


@pytest.mark.parametrize("seed", range(150))
def test_refine(real, seed):
    random = np.random.default_rng(seed)
    n, d, queries = pick(random, 105, 192, 256, 512), pick(random, 64, 128, 256), pick(random, 1, 5)
    types, q, k, v, mask = masked_problem(random, n, d, queries)
    options = {
        "n_channels": divisor(random, d),
        "window": pick(random, 0, 1, 20),
        "pooled": 1,
        "spread": 0.5,
        "scale": 0.05,
    }
    options = {name: value for name, value in options.items() if random.random() < 0.5}
    if random.random() < 0.8:
        options["n_rows"] = divisor(random, n)
        if random.random() < 0.7:
            options["block"] = divisor(random, options["n_rows"])
    summary_type = np.float32 if types[1] == "f32" else np.float16
    wanted = expected(reference.refine, q, k, v, mask, summary_type=summary_type, **options)
    # A mean that lies on a rounding boundary of F16 may fall either way.
    tolerance = 1e-3 if options.get("pooled") and types[1] != "f32" else 2e-5
    assert_close(real("refine", q, k, v, mask, types=types, **options), wanted, tolerance)


@pytest.mark.parametrize("seed", range(100))
def test_sketch(real, seed):
    random = np.random.default_rng(seed)
    n, d, queries = pick(random, 105, 256, 1120, 2304), pick(random, 64, 128, 256), pick(random, 1, 3)
    types, q, k, v, mask = masked_problem(random, n, d, queries)
    options = {"n_channels": d // pick(random, 2, 4), "window": pick(random, 0, 1, 20), "spread": 0.5, "scale": 0.05}
    options = {name: value for name, value in options.items() if random.random() < 0.5}
    if random.random() < 0.8:
        options["n_rows"] = divisor(random, n)
        if random.random() < 0.5:
            options["block"] = pick(random, *(size for size in range(1, 17) if options["n_rows"] % size == 0))
    wanted = expected(reference.sketch, q, k, v, mask, **options)
    assert_close(real("sketch", q, k, v, mask, types=types, **options), wanted)


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("seed", range(30))
def test_rotate(real, seed):
    random = np.random.default_rng(seed)
    n, d, queries = pick(random, 105, 256), pick(random, 64, 128, 256), pick(random, 20, 70)
    types, q, k, v, mask = masked_problem(random, n, d, queries)
    q[:, :, -1] *= pick(random, 1, 64)
    options = pick(random, {}, {"scale": 0.05})
    wanted = expected(reference.rotate, q, k, v, mask, **options)
    # A value that lies between two codes may fall either way. Rounding as such costs ten times this.
    assert relative_error(real("rotate", q, k, v, mask, types=types, **options), wanted) < 5e-4


@pytest.mark.parametrize(("size", "least", "most"), [(1, 0.015, 0.025), (15, 0, 1e-4)])
def test_rotate_loses_little_and_nothing_where_the_logits_are_huge(real, size, least, most):
    random = np.random.default_rng(0)
    q, k, v = ((size * stored(random, "f32", 1, 1, 256, 128)).astype(np.float16).astype(np.float32) for _ in range(3))
    assert least <= relative_error(real("rotate", q, k, v), expected(reference.exact, q, k, v)) < most


def test_rotate_is_blind_to_what_the_keys_share_and_to_hidden_rows(real):
    random = np.random.default_rng(0)
    q, k, v = (stored(random, "f16", 1, 1, 256, 64).astype(np.float32) for _ in range(3))
    mask = np.broadcast_to(np.where(np.arange(256) < 200, 0, -np.inf).astype(np.float16), (1, 1, 256, 256))
    wanted = expected(reference.exact, q, k, v, mask)
    k[..., 5] += 30
    k[:, :, 200:] = v[:, :, 200:] = np.nan
    assert 0.015 < relative_error(real("rotate", q, k, v, mask), wanted) < 0.025


@pytest.mark.parametrize("d", [64, 256])
@pytest.mark.parametrize("case", ["faint", "seen well by one query", "biased", "merely weak"])
def test_rotate_leaves_out_the_values_of_a_faint_tile_alone(real, d, case):
    random = np.random.default_rng(0)
    q, k, v = (stored(random, "f16", 1, 1, rows, d).astype(np.float32) / 2 for rows in (128, 512, 512))
    mask = np.zeros((1, 1, 128, 512), np.float16)
    q[..., 0], k[..., 0] = 10, 0
    k[:, :, 384:, 0] = -np.sqrt(d) * (0.25 if case == "merely weak" else 0.8)
    v[:, :, 384:] = 10_000
    q[0, 0, 70, 0] *= case != "seen well by one query"
    mask[0, 0, 5, [400, 500]] = -(case == "biased")

    found = real("rotate", q, k, v, mask)
    assert relative_error(found, expected(reference.rotate, q, k, v, mask)) < 5e-4
    kept = {"faint": [], "seen well by one query": range(64, 128)}.get(case, range(128))
    assert np.flatnonzero(found[0, 0].mean(axis=1) > 0.3).tolist() == list(kept)


def test_rotate_hides_a_value_that_is_not_finite_from_the_queries_before_it(real):
    random = np.random.default_rng(0)
    q, k, v = (stored(random, "f16", 1, 1, 256, 64).astype(np.float32) for _ in range(3))
    mask = np.triu(np.full((1, 1, 256, 256), -np.inf, np.float16), 1)
    wanted = real("rotate", q, k, v, mask).reshape(256, 64)
    v[:, :, 200] = np.inf
    found = real("rotate", q, k, v, mask).reshape(256, 64)
    assert_close(found[:200], wanted[:200])
    assert not np.isfinite(found[200:]).any()


def test_rotate_names_a_head_size_that_it_cannot_take(real):
    zeros = np.zeros((1, 1, 4, 96), np.float32)
    with pytest.raises(GgmlError, match="power of two, not 96"):
        real("rotate", zeros, zeros, zeros)


@pytest.mark.parametrize("version", ["refine", "sketch"])
@pytest.mark.parametrize("seed", range(10))
def test_every_row_is_exact_and_fewer_are_not(real, version, seed):
    random = np.random.default_rng(seed)
    q, k, v = operands(random, ["f32"] * 3, 256, 64, 256)
    mask = pick(random, None, np.triu(np.full((1, 1, 256, 256), -np.inf, np.float16), 1))
    wanted = expected(reference.exact, q, k, v, mask)
    assert_close(real(version, q, k, v, mask, n_rows=256, n_channels=divisor(random, 64)), wanted)
    assert np.abs(real(version, q, k, v, mask, n_rows=32) - wanted).max() > 0.05


def test_refine_takes_the_lower_of_equal_blocks(real):
    random = np.random.default_rng(0)
    q, v = stored(random, "f32", 1, 2, 1, 64), stored(random, "f32", 1, 1, 128, 64)
    k = np.tile(stored(random, "f32", 1, 1, 16, 64), (1, 1, 8, 1))
    assert_close(real("refine", q, k, v, n_rows=32), expected(reference.exact, q, k[:, :, :32], v[:, :, :32]))


@pytest.mark.parametrize("version", ["refine", "sketch"])
def test_one_key_is_found_among_thousands(real, version):
    random = np.random.default_rng(0)
    q, k, v = (stored(random, "f32", 1, 1, rows, 64) for rows in (1, 4096, 4096))
    k[0, 0, 1234] = 4 * q[0, 0, 0]
    assert_close(real(version, q, k, v, n_rows=64)[0, 0, 0], v[0, 0, 1234], 1e-3)


@pytest.mark.parametrize(
    ("version", "options"),
    [("pool", {"n_rows": 48}), ("pool", {"n_channels": 48}), ("refine", {"n_rows": 48}), ("refine", {"block": 48})],
)
def test_a_size_that_does_not_divide_is_named(real, version, options):
    zeros = np.zeros((1, 1, 64, 64), np.float32)
    with pytest.raises(GgmlError, match=r"48.*divide"):
        real(version, zeros, zeros, zeros, **options)
