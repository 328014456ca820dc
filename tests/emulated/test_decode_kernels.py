"""The real source of `fwht`, `prep`, `gdn` and `qkv` under the real plan, run by device.cpp.

A pass that declines leaves the right values too, so each test also reads the log of launches.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness import process
from harness.check import backend_ops, cases, decode, plan, references
from harness.check.decode import Run, Schedule
from harness.check.pool import FEW_THREADS, Outcome
from harness.check.trial import RUNS
from harness.execute import arms
from harness.models import synth
from harness.source import series
from harness.source.series import Selection

from . import library

# Logits move by 0.012 if the last bit of a norm's weights does, and by 0.05 with one wrong sign (check/logits.py).
ROUNDING = 0.025


@dataclass(frozen=True)
class Emulator:
    arm: arms.Arm
    warp_size: int
    log: Path

    @property
    def fwht_widths(self):
        """Those from 512 on whose row fits in shared memory."""
        return [width for width in cases.FWHT_WIDTHS if 512 <= width <= {32: 32768, 64: 8192}[self.warp_size]]

    def graphs(self):
        """The launches of each graph that has run."""
        return [line.split() for line in self.log.read_text().splitlines()]

    def count(self, launch):
        """How many graphs had it."""
        return sum(launch in graph for graph in self.graphs())

    def run(self, command):
        return process.run(command, env=self.arm.env(**FEW_THREADS), timeout=900)

    def compare_with_numpy(self, group):
        worker = [sys.executable, "-m", references.__name__, self.arm.build.bin, "CPU", group]
        done = self.run([*worker, str(max(cases.FWHT_WIDTHS))])
        assert done.returncode == 0, done.stderr[-1000:]
        return Outcome(**json.loads(done.stdout))


@pytest.fixture(scope="module", params=[32, 64])
def preload(request, cpu_build, tmp_path_factory):
    return request.param, library.build(cpu_build, tmp_path_factory.mktemp("emulated"), request.param, library.DECODE)


@pytest.fixture
def emulator(cpu_build, preload, tmp_path):
    (warp_size, path), log = preload, tmp_path / "launches"
    variables = {"LD_PRELOAD": str(path), "EMULATED_LAUNCHES": str(log)}
    return Emulator(arms.Arm(arms.PATCHED, cpu_build, variables), warp_size, log)


@pytest.mark.parametrize(
    ("selection", "launch", "declined"),
    [
        (Selection("FWHT_SIGNS", "small=1"), "PLANNED", 2),  # a width of 256
        (Selection("PREP_ACTIVATIONS"), "Q8", 6),  # nine columns, F16 weights, or no node in front
        (Selection("GDN_STEP"), "PLANNED", 0),
        (Selection("QKV_STORE"), "PLANNED", 1),  # 20 rotated values
    ],
    ids=["fwht", "prep", "gdn", "qkv"],
)
def test_the_kernels_agree_with_the_cpu(emulator, selection, launch, declined):
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, selection)))
    assert outcome.problems == []
    assert emulator.count(launch) == outcome.cases - declined > 0


def test_the_transform_agrees_with_numpy_at_each_width_that_fits(emulator):
    assert emulator.compare_with_numpy("fwht").problems == []
    graphs_a_width = len(emulator.graphs()) / len(cases.FWHT_WIDTHS)
    many_narrow_rows = 3 * RUNS  # of 512, with no signs that the kernel takes
    assert emulator.count("PLANNED") == len(emulator.fwht_widths) * graphs_a_width - many_narrow_rows


def test_fused_graphs_agree_with_numpy_in_reused_memory(emulator):
    assert emulator.compare_with_numpy("graphs").problems == []
    assert emulator.count("Q8") > len(emulator.graphs()) / 2


@pytest.mark.parametrize("variant", plan.load().variants, ids=lambda variant: variant.name)
def test_the_passes_match_the_graphs_of_a_model_and_keep_its_logits(cpu_build, emulator, variant, tmp_path):
    lora = synth.ensure_lora(variant.model) if variant.lora else None
    run = Run(synth.ensure(variant.model), Schedule(seqs=3, steps=20, churn=True), lora)
    (ours,) = decode.decode(emulator.arm, "CPU", [replace(run, out=tmp_path / "ours")])
    (theirs,) = decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=tmp_path / "theirs")])
    assert decode.distance(ours, theirs) < ROUNDING

    step = emulator.graphs()[-1]
    matched = {
        "fwht": step[:2] == ["GET_ROWS", "PLANNED"],  # the transform of the token's embedding
        "prep": "Q8" in step,
        "gdn": "GATED_DELTA_NET" not in step,
        "qkv": "ROPE" not in step,
    }
    assert [name for name in variant.expect if matched.get(name) is False] == []


def test_a_prompt_takes_one_launch_for_the_convolution_and_its_norms(cpu_build, emulator, tmp_path):
    run = Run(synth.ensure("tiny-f16"), Schedule(seqs=1, steps=2), options=("--prompt", "130"))
    (ours,) = decode.decode(emulator.arm, "CPU", [replace(run, out=tmp_path / "ours")])
    (theirs,) = decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=tmp_path / "theirs")])
    assert decode.distance(ours, theirs) < ROUNDING
    assert emulator.count("GATED_DELTA_NET") > 0
    assert (emulator.count("SSM_CONV"), emulator.count("CONCAT")) == (0, 0)


def test_with_the_toggles_set_the_plan_claims_nothing(emulator):
    toggles = arms.legacy(emulator.arm.build, series.load()).toggles
    decode.decode(emulator.arm, "CPU", [Run(synth.ensure("tiny-tied-folded"), Schedule(seqs=1, steps=1))], toggles)
    assert (emulator.count("PLANNED"), emulator.count("GATED_DELTA_NET")) == (0, 2)
