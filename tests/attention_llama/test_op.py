"""The op's C API and its `test-backend-ops` cases."""

import json
import sys
from pathlib import Path

import pytest

from harness import process
from harness.check import backend_ops


@pytest.fixture
def probe(run, cpu_build):
    def call(job, argument):
        done = run(sys.executable, Path(__file__).with_name("op_probe.py"), cpu_build.bin, job, json.dumps(argument))
        assert done.returncode == 0, process.describe_failure(done)
        return json.loads(done.stdout)

    return call


def test_the_backend_cases_run(run):
    done = run("test-backend-ops", "test", "-b", "CPU", "--output", "sql", "-o", "ATTN_TRANSFORM,ATTN_SUMMARIZE")
    outcome = backend_ops.judge(done)
    assert not outcome.problems
    assert done.stdout.count("'ATTN_TRANSFORM'") >= 120
    assert done.stdout.count("'ATTN_SUMMARIZE'") >= 36


def test_defaults_divide_the_shape(probe):
    odd = {"q": ["f32", [50, 1]], "k": ["f32", [50, 35]], "v": ["f32", [50, 35]]}
    requests = [
        {"name": "pool"},
        {"name": "pool", **odd},
        {"name": "refine"},
        {"name": "refine", "n_rows": 32},
        {"name": "refine", "n_channels": 16},
    ]
    answers = probe("resolve", requests)
    assert [(found["n_rows"], found["n_channels"], found["block"]) for found in answers] == [
        (24, 16, 0),
        (35, 25, 0),
        (12, 64, 4),
        (32, 64, 16),
        (12, 16, 1),
    ]
    assert [found["scale"] for found in answers] == pytest.approx([1 / 4, 1 / 5, 1 / 8, 1 / 8, 1 / 8])


def test_what_does_not_fit_is_named(probe):
    cases = [
        ({"name": "pool", "n_rows": 36}, "n' = 36 does not divide n = 96"),
        ({"name": "refine", "n_rows": -2}, "n' = -2 does not divide n = 96"),
        ({"name": "refine", "n_channels": 48}, "d' = 48 does not divide d = 64"),
        ({"name": "refine", "n_rows": 24, "block": 16}, "block of 16 rows does not divide n' = 24"),
        ({"name": "refine", "window": -1}, "negative"),
        ({"name": "sketch", "n_rows": 48, "block": 24}, "blocks of up to 16 rows, not 24"),
        ({"name": "sketch", "pooled": 1}, "sketch has no pooled rows"),
        ({"name": "refine", "version": 99}, "no version 99"),
        ({"name": "pool", "n_rows": 32}, "n/n' = 3 does not divide the 8 queries"),
        ({"name": "pool", "v": ["f16", [30, 96, 2]]}, "d/d' = 4 does not divide the head size 30"),
        ({"name": "pool", "k": ["q8_0", [64, 96, 2]]}, "pool does not take k of type q8_0"),
        ({"name": "pool", "mask": ["f16", [96, 8]]}, "pool takes no mask"),
        ({"name": "refine", "mask": ["f16", [96, 4]]}, "the mask must be"),
        ({"name": "refine", "q": ["f32", [64, 8, 3]]}, "2 heads of k do not divide the 3 of q"),
        ({"name": "refine", "q": ["f32", [32, 8, 4]]}, "head sizes of q and k differ"),
        ({"name": "refine", "v": ["f16", [64, 48, 2]]}, "same numbers of rows"),
    ]
    for message, (_, expected) in zip(probe("resolve", [request for request, _ in cases]), cases, strict=True):
        assert expected in message


@pytest.mark.parametrize(("name", "pooled"), [("refine", 0), ("refine", 1), ("sketch", 0)])
def test_lists_select_what_a_mask_does(probe, name, pooled):
    from_lists, from_exact = probe("listed", {"name": name, "pooled": pooled})
    assert from_lists < 1e-5
    assert from_exact > 1e-2
