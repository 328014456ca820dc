import os

import pytest

from harness import process
from harness.build import builds, gpu, native
from harness.errors import UserError
from harness.source import series


def test_the_real_cpu_build_runs_ops_and_knows_its_source(cpu_build):
    command = [cpu_build.bin / "test-backend-ops", "-b", "CPU", "-o", "SQRT"]
    completed = process.run(command, env=os.environ | cpu_build.env())
    assert completed.returncode == 0
    assert "SQRT(type=f32" in completed.stdout
    assert all((cpu_build.bin / tool).exists() for tool in (*builds.TOOLS, native.DECODE_LOGITS))
    assert not cpu_build.cuda
    assert cpu_build.info["upstream"] == series.load().pin.commit != cpu_build.info["tree"]


def test_a_second_ensure_rewrites_nothing(cpu_build):
    before = {path: path.stat().st_mtime_ns for path in cpu_build.bin.iterdir()}
    assert builds.ensure(cpu=True, server=True) == cpu_build
    assert {path: path.stat().st_mtime_ns for path in cpu_build.bin.iterdir()} == before


@pytest.mark.gpu
def test_the_real_cuda_build_sees_the_gpu(gpu_build):
    completed = process.run([gpu_build.bin / "llama-bench", "--list-devices"], env=os.environ | gpu_build.env())
    assert "CUDA0" in completed.stdout


@pytest.mark.parametrize(("named", "arch"), [("90", "90"), ("sm_75", "75"), ("8.6", "86"), ("120a", "120a")])
def test_an_architecture_may_be_spelt_in_the_usual_ways(named, arch):
    assert builds.choose_arch(cpu=False, arch=named) == arch


@pytest.mark.parametrize("named", ["", "9", "hopper", "90;80", "../90"])
def test_anything_else_is_refused(named):
    with pytest.raises(UserError, match="not a GPU architecture"):
        builds.choose_arch(cpu=False, arch=named)


@pytest.mark.parametrize(
    ("built_for", "on", "runs"),
    [
        *[("90", "90", True), ("80", "86", True), ("86", "80", False), ("90", "100", False), ("cpu", "90", False)],
        *[("100a", "103", False), ("100f", "103", True), ("120", "121", False), ("75-120", "120", True)],
    ],
)
def test_which_gpus_run_a_build(built_for, on, runs):
    assert gpu.runs(built_for=built_for, on=on) == runs
