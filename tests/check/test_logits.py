from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness.build.builds import Build
from harness.build.native import TRACE_LIBRARY
from harness.check import decode, logits, plan, runner
from harness.check.decode import Run, Schedule
from harness.check.plan import Endurance, Variant
from harness.check.pool import CheckResult, Pool
from harness.errors import CheckFailed
from harness.execute import arms
from harness.execute.arms import Arm
from harness.models import shapes, synth
from harness.source import gguf_py, series
from harness.source.series import Patch

FaultyBuild = Callable[[str, str], Build]
SPEC = "tiny-tied-folded"
PLAN = replace(plan.load(), sensitivity=SPEC, schedules={"one": Schedule(1, 48)}, variants=[Variant(SPEC)])


def edited(path: Path, noise: float) -> Path:
    """The model with noise in its norm weights, which stands for another order or precision of arithmetic."""
    path.write_bytes(synth.ensure(SPEC).read_bytes())
    reader, rng = gguf_py.load().GGUFReader(path, "r+"), np.random.default_rng(0)
    for tensor in reader.tensors:
        if tensor.name.endswith("norm.weight"):
            tensor.data[...] *= 1 + noise * rng.standard_normal(tensor.data.shape)
    reader.data.flush()
    return path


def compare(faulty_build: FaultyBuild, tmp_path: Path, patched: Path, cpu_noise: float = 0) -> list[CheckResult]:
    """The comparison on a pretended GPU: the CPU, with other weights in the patched arm, and with noise for the CPU."""
    wrong_reference = f'set -- "${{@/#*.f32.gguf/{edited(tmp_path / "cpu.gguf", cpu_noise)}}}"' if cpu_noise else ":"
    script = f"""
    model="{synth.ensure(SPEC)}"; other="$model"
    if [[ $2 == CPU ]]; then {wrong_reference}
    elif [[ -z $OFF ]]; then other="{patched}"; fi
    shift 2; exec "$REAL" --device CPU "${{@/#"$model"/$other}}"
    """
    build = replace(faulty_build("decode-logits", script), cuda=True)
    legacy = Arm(arms.LEGACY, build, {"OFF": "1"})
    with Pool() as pool:
        logits.Comparison(pool, PLAN, logits.Contest(arms.patched(build), legacy, legacy), tmp_path).add_checks()
        return pool.results()


@pytest.mark.parametrize("noise", [1e-7, 2e-4], ids=["F32", "F16"])
def test_rounding_passes_and_a_flipped_sign_would_not(faulty_build: FaultyBuild, tmp_path: Path, noise: float) -> None:
    flipped, same = compare(faulty_build, tmp_path, edited(tmp_path / "patched.gguf", noise))
    assert flipped.passed and same.passed
    assert same.cases == 48 * len(logits.GRAPH_MODES)
    bound = same.figures["one/graphs/legacy_to_exact"]
    assert 0 < same.figures["one/graphs/patched_to_exact"] != bound < 0.02
    assert flipped.figures["one/graphs/patched_to_exact"] > 2 * bound


def test_an_error_smaller_than_the_rounding_of_activations_fails(faulty_build: FaultyBuild, tmp_path: Path) -> None:
    result = compare(faulty_build, tmp_path, edited(tmp_path / "patched.gguf", 3.5e-3))[1]
    assert not result.passed
    assert result.figures["one/graphs/patched_to_exact"] < 2**0.5 * result.figures["one/graphs/legacy_to_exact"]


def test_a_flipped_sign_in_the_patched_arm_fails(faulty_build: FaultyBuild, tmp_path: Path) -> None:
    logits.flip_sign(synth.ensure(SPEC), tmp_path / "wrong.gguf")
    result = compare(faulty_build, tmp_path, tmp_path / "wrong.gguf")[1]
    assert not result.passed
    assert "no-graphs: patched to exact" in result.detail


def test_nan_fails(faulty_build: FaultyBuild, tmp_path: Path) -> None:
    result = compare(faulty_build, tmp_path, edited(tmp_path / "patched.gguf", np.nan))[1]
    assert not result.passed
    assert "patched logits are not finite" in result.detail


def test_a_bound_too_loose_to_see_a_sign_fails(faulty_build: FaultyBuild, tmp_path: Path) -> None:
    result = compare(faulty_build, tmp_path, synth.ensure(SPEC), cpu_noise=0.2)[0]
    assert not result.passed
    assert "a wrong sign passes" in result.detail


@pytest.mark.parametrize(("noise", "passes"), [(0.0, True), (np.nan, False)])
def test_endurance(noise: float, passes: bool, faulty_build: FaultyBuild, tmp_path: Path) -> None:
    build = faulty_build("decode-logits", f'exec "$REAL" "$@" --model "{edited(tmp_path / "model.gguf", noise)}"')
    with Pool() as pool:
        logits.add_endurance(pool, Endurance(SPEC, 20), arms.patched(build))
        assert [(result.passed, result.cases) for result in pool.results()] == [(passes, 20)]


@pytest.mark.parametrize(
    ("in_patched", "in_legacy", "idle", "verdicts"),
    [
        ("ours", "theirs", set(), [True, True]),
        ("ours", "ours", set(), [False, True]),
        ("theirs", "theirs", set(), [True, False]),
        ("theirs", "theirs", {"p"}, [True, True]),
    ],
)
def test_the_trace_catches_a_dead_toggle_and_a_fallback(
    in_patched: str, in_legacy: str, idle: set[str], verdicts: list[bool], faulty_build: FaultyBuild
) -> None:
    script = f"""
    kernel={in_patched}; [[ $OFF ]] && kernel={in_legacy}
    printf '1\\t2\\t1\\t1\\t1\\t32\\t0\\tvoid %s<4>(float*)\\nend\\t0\\n' $kernel > "$GGML_KERNELS_TRACE"
    """
    build = faulty_build("decode-logits", script)
    (build.bin / TRACE_LIBRARY).touch()
    patches = replace(series.load(), patches=(Patch("p", toggle="OFF", kernels=("ours",)),))
    legacy = arms.legacy(build, patches)
    with Pool() as pool:
        expecting = replace(PLAN, variants=[Variant(SPEC, expect=["p"])])
        logits.add_traces(pool, expecting, patches, logits.Contest(arms.patched(build), legacy, legacy), idle)
        assert [result.passed for result in pool.results()] == verdicts


def test_churn_is_repeatable_and_leaves_sequences_idle(cpu_build: Build, tmp_path: Path) -> None:
    runs = [Run(synth.ensure(SPEC), Schedule(3, 72, churn=True), out=tmp_path / name) for name in "ab"]
    first, second = decode.decode(arms.patched(cpu_build), "CPU", runs)
    assert 72 < first.tokens < 3 * 72
    assert (tmp_path / "a").stat().st_size == first.tokens * shapes.get(SPEC).vocab * 4
    assert decode.distance(first, second) == 0


def test_a_run_that_fails_takes_no_other_with_it(cpu_build: Build, tmp_path: Path) -> None:
    good = Run(synth.ensure(SPEC), Schedule(1, 2))
    with Pool() as pool:
        batch = decode.Batch(
            pool, arms.patched(cpu_build), "CPU", {1: good, 2: replace(good, model=tmp_path / "no"), 3: good}
        )
        assert (batch[1].tokens, batch[3].tokens) == (2, 2)
        with pytest.raises(CheckFailed, match="cannot load the model"):
            batch[2]


def test_a_missing_device_is_a_failure(cpu_build: Build) -> None:
    with pytest.raises(CheckFailed, match="no device named CUDA0"):
        decode.decode(arms.patched(cpu_build), "CUDA0", [Run(synth.ensure(SPEC), Schedule(1, 1))])


def test_the_plan_names_real_shapes_and_patches_and_long_enough_runs() -> None:
    loaded = plan.load()
    assert all(shapes.get(variant.model).spec == variant.model for variant in loaded.variants)
    expected = {name for variant in loaded.variants for name in variant.expect}
    assert expected <= {patch.name for patch in series.load().patches if patch.kernels}
    assert all(shapes.get(model) for setup in loaded.setups for model in (*setup.models, *loaded.threaded))
    assert loaded.sensitivity in [variant.name for variant in loaded.variants]
    assert all(schedule.seqs * schedule.steps >= 256 for schedule in loaded.schedules.values())


@pytest.mark.gpu
def test_the_full_check_passes_on_the_gpu(gpu_build: Build) -> None:
    assert [result for result in runner.run(gpu_build, series.load(), level="full") if not result.passed] == []
