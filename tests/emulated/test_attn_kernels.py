"""The real source of the attention kernels, run by device.cpp and compared with the CPU's ops."""

import pytest

from harness import process
from harness.check import backend_ops
from harness.check.pool import FEW_THREADS
from harness.execute import arms
from harness.source.series import Selection

from . import library

EXACT = [*library.PLAN, library.HERE / "fattn.cpp"]
PROMPT = [*library.PLAN, library.HERE / "prompt.cpp"]


def run_cases(cpu_build, emulator, cases, **variables):
    arm = arms.patched(cpu_build)
    env = arm.env(**FEW_THREADS | {"OMP_THREAD_LIMIT": "1"}, LD_PRELOAD=str(emulator), **variables)
    done = process.run(backend_ops.command(arm, cases), env=env, timeout=900)
    outcome = backend_ops.judge(done)
    assert outcome.problems == []
    return outcome.cases, done.stderr


@pytest.mark.parametrize(("params", "warp_size", "fewest"), [("", 32, 465), ("small=1", 64, 250)], ids=["32", "64"])
def test_transformed_attention_agrees_with_the_cpu(cpu_build, tmp_path, params, warp_size, fewest):
    emulator = library.build(cpu_build, tmp_path, warp_size, library.ATTN)
    count, stderr = run_cases(
        cpu_build, emulator, Selection("ATTN_SUMMARIZE,ATTN_TRANSFORM", f"^(?!version=rotate).*{params}")
    )
    assert stderr.count("emulated\n") >= count >= fewest


def test_rotated_attention_agrees_with_the_cpu(cpu_build, tmp_path):
    emulator = library.build(cpu_build, tmp_path, 32, [library.HERE / "rotate.cpp", library.ROTATE], "EMULATED_SM90")
    # The cases that all versions share have Q in F16 unless K is in F32.
    count, stderr = run_cases(
        cpu_build, emulator, Selection("ATTN_TRANSFORM", r"^version=rotate,type=(\w+,d=.*small=1|f32)")
    )
    assert stderr.count("emulated\n") == count >= 30


@pytest.fixture(scope="module")
def exact(cpu_build, tmp_path_factory):
    return library.build(cpu_build, tmp_path_factory.mktemp("emulated"), 32, EXACT)


@pytest.mark.parametrize(
    ("sms", "shared_kb", "params", "fewest"),
    [(108, 163, "d=(64|128|256),", 127), (6, 99, "d=(64|128|256),n_rows=(256|1280),", 68)],
    ids=["large-gpu", "small-gpu"],
)
def test_exact_attention_agrees_with_the_cpu_in_one_launch(cpu_build, exact, tmp_path, sms, shared_kb, params, fewest):
    log = tmp_path / "launches"
    device = {"EMULATED_SMS": str(sms), "EMULATED_SHARED_KB": str(shared_kb), "EMULATED_LAUNCHES": str(log)}
    count, _ = run_cases(cpu_build, exact, Selection("FATTN_SPLIT,FATTN_SPLIT_FAULT", params), **device)
    graphs = [line.split() for line in log.read_text().splitlines() if line.strip()]
    assert count >= fewest
    assert graphs == [["PLANNED"]] * count


@pytest.fixture(scope="module")
def prompt(cpu_build, tmp_path_factory):
    return library.build(cpu_build, tmp_path_factory.mktemp("emulated"), 32, PROMPT, "EMULATED_SM90")


def run_prompts(cpu_build, prompt, tmp_path, params, sms, **variables):
    """The launches of each case."""
    log = tmp_path / "launches"
    device = {"EMULATED_SMS": str(sms), "EMULATED_LAUNCHES": str(log)}
    count, _ = run_cases(cpu_build, prompt, Selection("FATTN_PROMPT,FATTN_PROMPT_FAULT", params), **device, **variables)
    graphs = [line.split() for line in log.read_text().splitlines() if line.strip()]
    assert len(graphs) == count
    return graphs


def test_attention_over_a_prompt_agrees_with_the_cpu(cpu_build, prompt, tmp_path):
    graphs = run_prompts(cpu_build, prompt, tmp_path, "small=1|n_rows=9000,", sms=2)
    assert len(graphs) >= 47
    assert {launch for graph in graphs for launch in graph} == {"PLANNED"}


def test_the_splits_of_a_prompt_are_merged(cpu_build, prompt, tmp_path):
    graphs = run_prompts(cpu_build, prompt, tmp_path, "n_rows=(999|9000),", sms=132)
    assert graphs == [["PLANNED"] * 3] * 4


def test_a_small_prompt_in_a_padded_cache_is_left_to_upstream(cpu_build, prompt, tmp_path):
    assert run_prompts(cpu_build, prompt, tmp_path, "n_rows=1024,n_group=4,", sms=2) == [["FLASH_ATTN_EXT"]]


@pytest.mark.parametrize("variable", ["GGML_CUDA_FATTN_PROMPT_LEGACY", "GGML_CUDA_PORTABLE"])
def test_the_toggle_and_other_gpus_leave_a_prompt_to_upstream(cpu_build, prompt, tmp_path, variable):
    assert run_prompts(cpu_build, prompt, tmp_path, "n_rows=333,", sms=2, **{variable: "1"}) == [["FLASH_ATTN_EXT"]] * 3
