"""Sequences that each have a cache share a ubatch although others between them are idle."""

from dataclasses import replace

import pytest

from harness import process
from harness.check import decode
from harness.check.decode import Run, Schedule
from harness.execute import arms
from harness.models import shapes, synth

SCHEDULE = Schedule(seqs=7, steps=40, churn=True)
LEGACY = {"GGML_CUDA_SLOT_GAPS_LEGACY": "1"}


def evaluations(build, run, **variables):
    arm = arms.patched(build)
    output = process.output(decode.command(arm, "CPU", [run]), "decode", env=arm.env(**variables))
    return int(output.partition('"evaluations": ')[2].partition(",")[0])


@pytest.mark.parametrize("model", ["tiny-llama3", "tiny-gemma3", "tiny-q4_k_m", "tiny-gpt-oss"])
def test_each_step_is_one_graph_with_the_same_logits(cpu_build, model, tmp_path):
    """In F32, so that the size of a batch moves the logits only by the rounding of the cache."""
    synth.write_model(replace(shapes.get(model), type="F32"), tmp_path / "model.gguf")
    run = Run(tmp_path / "model.gguf", SCHEDULE, options=("--separate",))
    (ours,) = decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=tmp_path / "ours")])
    (theirs,) = decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=tmp_path / "theirs")], LEGACY)
    assert decode.distance(ours, theirs) < 1e-3

    counted = replace(run, options=(*run.options, "--count"))
    assert evaluations(cpu_build, counted) == SCHEDULE.seqs + SCHEDULE.steps < evaluations(cpu_build, counted, **LEGACY)


def test_lossy_attention_finds_the_same_rows(cpu_build, tmp_path):
    synth.write_model(replace(shapes.get("tiny-llama3"), type="F32"), tmp_path / "model.gguf")
    run = Run(tmp_path / "model.gguf", SCHEDULE, options=("--separate", "--prompt", "300"))
    lossy = {"LLAMA_ATTN_TRANSFORM": "1/8", "LLAMA_ATTN_TRANSFORM_MIN": "1"}
    ours, theirs, exact = (
        decode.decode(arms.patched(cpu_build), "CPU", [replace(run, out=tmp_path / str(index))], variables)[0]
        for index, variables in enumerate((lossy, lossy | LEGACY, {}))
    )
    assert decode.distance(ours, theirs) < decode.distance(ours, exact) / 20
