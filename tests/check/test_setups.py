"""The set-ups and the real model on a pretended GPU: the CPU, with slightly or very different weights in each role."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness.check import decode, logits, plan, real_model, setups
from harness.check.decode import Run, Schedule
from harness.check.plan import Setup
from harness.check.pool import Pool
from harness.errors import CheckFailed
from harness.execute import arms
from harness.models import synth
from harness.source import gguf_py

SPEC = "tiny-llama3"


def edited(path: Path, noise: float, seed: int) -> Path:
    path.write_bytes(synth.ensure(SPEC).read_bytes())
    reader, rng = gguf_py.load().GGUFReader(path, "r+"), np.random.default_rng(seed)
    for tensor in reader.tensors:
        if tensor.name.endswith("norm.weight"):
            tensor.data[...] *= 1 + noise * rng.standard_normal(tensor.data.shape)
    reader.data.flush()
    return path


@pytest.fixture
def contest(faulty_build, tmp_path):
    def make(patched_noise: float) -> logits.Contest:
        script = f"""
        model="{synth.ensure(SPEC)}"; other="$model"
        if [[ $OFF && $2 != CPU ]]; then other="{edited(tmp_path / "legacy.gguf", 1e-3, 1)}"
        elif [[ $2 != CPU ]]; then other="{edited(tmp_path / "patched.gguf", patched_noise, 2)}"; fi
        shift 2; set -- "${{@/#CUDA1/CPU}}"; exec "$REAL" --device CPU "${{@/#"$model"/$other}}"
        """
        build = replace(faulty_build("decode-logits", script), cuda=True)
        legacy = arms.Arm(arms.LEGACY, build, {"OFF": "1"})
        return logits.Contest(arms.patched(build), legacy, legacy)

    return make


def run_setups(chosen, contest, tmp_path):
    with Pool() as pool:
        setups.add(pool, replace(plan.load(), setups=chosen), contest, tmp_path)
        return pool.results()


@pytest.mark.parametrize(("noise", "passes"), [(1e-3, True), (0.1, False), (np.nan, False)])
def test_rounding_passes_and_a_wrong_answer_fails(noise, passes, contest, tmp_path) -> None:
    chosen = [
        Setup("callback", [SPEC], steps=8, watch=True),
        Setup("prompt", [SPEC], steps=2, cache="q8_0", flags="--no-reuse --prompt 20 --ubatch 8 --prompt-logits"),
    ]
    callback, prompt = run_setups(chosen, contest(noise), tmp_path)
    assert [(row.passed, row.cases) for row in (callback, prompt)] == [(passes, 8), (passes, 22)]
    assert ("not finite" if np.isnan(noise) else "inputs: patched to legacy") in callback.detail


def test_a_layer_split_with_no_pipeline_fails(contest, tmp_path) -> None:
    whole = Setup("whole", [SPEC], steps=2, split="layer")
    piped, row = run_setups([whole, replace(whole, name="part", flags="--gpu-layers 2")], contest(1e-3), tmp_path)
    assert piped.passed and not row.passed
    assert row.detail == "llama.cpp did not turn on pipeline parallelism, which this set-up is to test"


def test_the_driver_takes_the_flags_of_every_setup(cpu_build) -> None:
    """It parses all runs before the first, which here fails for its missing model."""
    runs = [Run(Path("none"), Schedule(1, 1)), *(setups.run_of(setup, SPEC) for setup in plan.load().setups)]
    with pytest.raises(CheckFailed, match="cannot load the model none"):
        decode.decode(arms.patched(cpu_build), "CPU", runs)


def test_a_prompt_in_parts_gives_the_logits_of_single_steps(cpu_build, tmp_path) -> None:
    model, text = synth.ensure(SPEC), ("--text", real_model.TEXT, "--repeat", "2", "--prompt-logits")
    stepped = Run(model, Schedule(1, 11), out=tmp_path / "a", options=(*text, "--prompt", "1"))
    prompted = Run(model, Schedule(1, 1), out=tmp_path / "b", options=(*text, "--prompt", "11", "--ubatch", "4"))
    first, second = decode.decode(arms.patched(cpu_build), "CPU", [stepped, prompted])
    assert first.tokens == second.tokens == 24
    assert decode.distance(first, second) < 0.03
    assert np.abs(decode.logits(first)[11] - decode.logits(first)[23]).max() > 0.1


@pytest.mark.parametrize(("noise", "passes"), [(1e-3, True), (0.02, False)])
def test_a_kl_above_the_legacy_arms_fails(noise, passes, contest, tmp_path, monkeypatch) -> None:
    monkeypatch.setattr(real_model, "STEPS", 8)
    with Pool() as pool:
        real_model.add(pool, [synth.ensure(SPEC)], contest(noise), tmp_path)
        row, prompts = pool.results()
    assert (row.passed, row.cases) == (passes, 8 * real_model.PASSAGES)
    assert prompts.passed == passes
    assert prompts.cases >= real_model.LONG_PROMPT * real_model.PASSAGES
    assert row.figures["legacy_kl"] > 0
