"""The real source of `matvec` and `siblings` for every format, with the other passes of a decode step around it."""

import json
import sys
from dataclasses import replace

import pytest

from harness.check import backend_ops, decode, references
from harness.check.decode import Run, Schedule
from harness.execute import arms
from harness.models import synth
from harness.source.series import Selection

# The CPU rounds activations in other blocks, which moves logits by about 0.02. One wrong sign moves them by 0.05.
QUANTIZATION = 0.035
# As on a card that has no other kernel for 8 columns.
ALONE = {"GGML_CUDA_GEMM_STEP_LEGACY": "1"}


def run_cases(emulator, op):
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, Selection(op, "small=1"))))
    assert outcome.problems == []
    return outcome.cases


@pytest.mark.parametrize("portable", [{}, {"GGML_CUDA_PORTABLE": "1"}], ids=["227 KiB", "99 KiB"])
def test_every_format_agrees_with_the_cpu(emulate, portable):
    emulator = emulate(**ALONE, **portable)
    assert run_cases(emulator, "MATVEC") == emulator.count("PLANNED") > 0
    assert (emulator.count("MUL_MAT"), emulator.count("RMS_NORM"), emulator.count("ADD")) == (0, 0, 0)


@pytest.mark.parametrize(("columns", "left"), [("[1-4]", False), ("[5-8]", True)])
def test_many_columns_are_left_to_the_few_row_mmq(emulate, columns, left):
    emulator, chosen = emulate(**ALONE, EMULATED_MMQ_FEW="1"), Selection("MATVEC", f"type=q4_K,.*n={columns},.*small=1")
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, chosen)))
    assert outcome.cases and not outcome.problems
    assert emulator.count("MUL_MAT") == (outcome.cases if left else 0)


@pytest.mark.parametrize("toggles", [ALONE, {}])
def test_a_small_product_of_a_few_columns_with_nothing_to_fuse_is_left_to_upstream(emulate, toggles):
    emulator = emulate(**toggles)
    assert run_cases(emulator, "MATVEC_BARE") == 4
    assert ["MUL_MAT" in graph for graph in emulator.graphs()] == [False, True, True, bool(toggles)]


def test_siblings_of_any_formats_share_a_launch(emulate):
    emulator = emulate(**ALONE)
    cases = run_cases(emulator, "MATVEC_SIBLINGS")
    launches = [graph.count("PLANNED") for graph in emulator.graphs()]
    assert launches.count(1) == 15  # one column of each format, with its norm or bias
    assert sum(launches) <= 2 * cases
    assert emulator.count("MUL_MAT") == 1  # F16


def hold_references(emulator, group, *flags):
    worker = [sys.executable, "-m", references.__name__, emulator.arm.build.bin, "CPU", group, "2048", "--strict"]
    done = emulator.run([*worker, *flags])
    assert done.returncode == 0, done.stderr[-1000:]
    assert emulator.count("PLANNED") > 0
    return json.loads(done.stdout)["problems"]


@pytest.mark.parametrize("group", ["matvec", "extremes", "hazards", "fusions"])
def test_the_references_hold(emulate, group):
    assert hold_references(emulate(**ALONE), group) == []


def decode_a_few_steps(cpu_build, emulator, model, folder):
    """Returns the launches of the last one."""
    run = Run(synth.ensure(model), Schedule(seqs=1, steps=4))
    (ours,) = decode.decode(emulator.arm, "CPU", [replace(run, out=folder / "ours")])
    (theirs,) = decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=folder / "theirs")])
    assert decode.distance(ours, theirs) < QUANTIZATION
    return emulator.graphs()[-1]


def test_a_type_that_the_kernel_lacks_leaves_its_siblings_to_it(cpu_build, emulate, tmp_path):
    assert decode_a_few_steps(cpu_build, emulate(), "tiny-dynamic", tmp_path).count("MUL_MAT") == 2


# Attention is one of them, and is the CPU's here.
@pytest.mark.parametrize(("model", "per_layer"), [("tiny-llama3", 6), ("tiny-qwen2", 6), ("tiny-gemma3", 8)])
def test_a_layer_takes_few_launches(cpu_build, emulate, model, per_layer, tmp_path):
    step = decode_a_few_steps(cpu_build, emulate(), model, tmp_path)
    first, second, *_ = (i for i, launch in enumerate(step) if launch == "FLASH_ATTN_EXT")
    assert "MUL_MAT" not in step
    assert [launch for launch in step[first + 1 : second] if launch != "FENCE"] == ["PLANNED"] * (per_layer - 1)
