"""`qkv` and `prep` in the graphs of the common architectures, with the addresses that llama.cpp's allocator gives."""

import pytest

from harness.check import backend_ops, decode
from harness.check.decode import Run, Schedule
from harness.execute import arms
from harness.models import synth
from harness.source.series import Selection

from . import library
from .test_decode_kernels import ROUNDING, Emulator

ATTENTION = "FLASH_ATTN_EXT"
MODELS = ["tiny-llama3", "tiny-qwen2", "tiny-qwen3", "tiny-gemma3", "tiny-q4_k_m"]


@pytest.fixture(scope="module")
def preload(cpu_build, tmp_path_factory):
    return library.build(cpu_build, tmp_path_factory.mktemp("emulated"), 32, library.DECODE)


@pytest.fixture
def emulator(cpu_build, preload, tmp_path):
    log = tmp_path / "launches"
    variables = {"LD_PRELOAD": str(preload), "EMULATED_LAUNCHES": str(log)}
    return Emulator(arms.Arm(arms.PATCHED, cpu_build, variables), 32, log)


def logits(arm, model, schedule, cache, out):
    command = [*decode.command(arm, "CPU", [Run(synth.ensure(model), schedule, out=out)]), "--cache", cache]
    done = Emulator(arm, 32, out).run(command)
    assert done.returncode == 0, done.stderr[-1000:]
    return decode.Decoded(0, 0, out)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("model", MODELS)
def test_the_passes_take_a_whole_layer_and_keep_its_logits(cpu_build, emulator, model, cache, tmp_path):
    schedule = Schedule(seqs=3, steps=8, churn=cache == "f16")  # a unified cache, or one for each sequence
    ours = logits(emulator.arm, model, schedule, cache, tmp_path / "ours")
    theirs = logits(arms.patched(cpu_build), model, schedule, cache, tmp_path / "theirs")
    assert decode.distance(ours, theirs) < ROUNDING

    assert emulator.count(ATTENTION) > schedule.steps
    assert (emulator.count("ROPE"), emulator.count("SET_ROWS")) == (0, 0)
    for step in emulator.graphs()[-schedule.steps :]:
        assert not {"RMS_NORM", "SCALE"} & set(step), step
        assert "GET_ROWS" not in step[step.index(ATTENTION) :], step
        for i in (i for i, launch in enumerate(step) if launch == ATTENTION):
            assert step[i + 1] != "MUL_MAT" or cache == "f16", step  # the transform back
        assert model != "tiny-gemma3" or "ADD" not in step, step


def test_rope_is_exact_far_into_a_context(emulator):
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, Selection("QKV_STORE_FAULT"))))
    assert outcome.problems == []
    assert emulator.count("PLANNED") == outcome.cases > 0


@pytest.mark.parametrize(
    ("selection", "left"),
    [
        # 20 rotated values. Stores also for Q4_0, BF16, a transposed V or a second reader of K.
        (Selection("QKV_STORE"), {"ROPE": 1, "SET_ROWS": 9}),
        (Selection("PREP_ACTIVATIONS", "residual="), {"ADD": 3}),  # an ADD in place, or 8448 values
    ],
    ids=["qkv", "residual"],
)
def test_only_what_a_kernel_lacks_is_left_to_the_backend(emulator, selection, left):
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, selection)))
    assert outcome.problems == []
    assert {op: emulator.count(op) for op in left} == left
