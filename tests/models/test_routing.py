"""Experts that every token chose would be read once for all, and flatter the kernels."""

import numpy as np
import pytest

from harness.check import decode
from harness.check.decode import Run, Schedule
from harness.execute import arms
from harness.models import shapes, synth

STEPS = 400


@pytest.mark.parametrize("model", ["tiny-qwen3moe", "tiny-qwen35moe", "tiny-gpt-oss"])
def test_a_random_router_spreads_tokens_over_its_experts(cpu_build, model, tmp_path):
    shape, options = shapes.get(model), ("--prompt", "1", "--choices", tmp_path / "ids")
    decode.decode(arms.patched(cpu_build), "CPU", [Run(synth.ensure(model), Schedule(1, STEPS), options=options)])
    ids = np.fromfile(tmp_path / "ids", np.float32).astype(int).reshape(STEPS + 1, shape.layers, shape.experts_used)
    even = shape.experts_used / shape.experts
    for layer in range(shape.layers):
        chosen = np.eye(shape.experts, dtype=bool)[ids[:, layer]].any(axis=1)
        assert 0.3 * even < chosen.mean(axis=0).min() and chosen.mean(axis=0).max() < 2 * even
        assert (chosen[1:] & chosen[:-1]).sum() / chosen[1:].sum() < 1.4 * even
