from pathlib import Path

import pytest

from harness.build.builds import Build
from harness.errors import CheckFailed
from harness.execute import arms, trace
from harness.execute.trace import Launch
from harness.measure import proof
from harness.measure.programs import Programs
from harness.measure.suites import Expectation

BUILD = Build(Path("bin"), True, {})


def launch(signature, nbytes=0):
    return Launch(signature, 0, 1, (1, 1, 1), 32, nbytes)


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("arange_f32(float*, int, float, float)", "arange_f32"),
        ("void mul_mat_vec_q<(ggml_type)42, 1, false>(void const*, ggml_cuda_mm_fusion_args_device)", "mul_mat_vec_q"),
        ("void k_bin_bcast<&(op_mul(float, float)), float>(float const*)", "k_bin_bcast"),
        ("void (anonymous namespace)::matvec_rows<ours::q2, 1>((anonymous namespace)::args)", "matvec_rows"),
        ("ours::gdn_step_conv(ours::args)", "gdn_step_conv"),
        ("sm90_xmma_gemm_f32f32_tf32f32", "sm90_xmma_gemm_f32f32_tf32f32"),
    ],
)
def test_a_kernels_name_is_its_functions(signature, name):
    assert launch(signature).name == name


def test_launches_are_sorted_by_start():
    text = "30\t35\t0\t0\t0\t0\t64\t[copy]\n10\t22\t4\t2\t1\t128\t0\tk(int)\nend\t0\n"
    assert trace.parse(text) == [
        Launch("k(int)", 10, 22, (4, 2, 1), 128, 0),
        Launch("[copy]", 30, 35, (0, 0, 0), 0, 64),
    ]


@pytest.mark.parametrize("text", ["", "10\t22\t4\t2\t1\t128\t0\tk(int)\n", "end\t3\n"])
def test_a_partial_trace_proves_nothing(text):
    with pytest.raises(CheckFailed, match="cut short"):
        trace.parse(text)


def test_steps_end_at_the_logits_and_leave_out_the_load():
    step = [launch("[upload]", 4), launch("a()"), launch("[download]", 8), launch("b()"), launch("[download]", 4096)]
    launches = [launch("[upload]", 1 << 20), *step * 3, launch("[fill]", 64)]
    assert trace.last_steps(launches, 2) == [step, step]
    with pytest.raises(CheckFailed, match="2 whole decode steps"):
        trace.last_steps(launches, 3)


def test_a_trace_of_op_rows_is_cut_at_the_markers(monkeypatch):
    marker, a, b = launch("arange_f32(float*)"), launch("a()"), launch("b()")
    monkeypatch.setattr(trace, "kernels", lambda *args, **options: [marker, a, b, marker, marker, b])
    programs = Programs(arms.patched(BUILD), 1)
    assert programs.trace_ops([None] * 3) == [[a, b], [], [b]]
    with pytest.raises(CheckFailed, match="3 rows, not 4"):
        programs.trace_ops([None] * 4)


@pytest.mark.parametrize(
    ("only", "launched", "violation"),
    [
        ("prep", ["fwht_rows", "matvec_rows"], None),
        ("prep", ["matvec_rows"], "fwht_rows did not run"),
        ("matvec", ["prep_activations", "matvec_siblings"], None),
        ("fwht", ["matvec_rows", "prep_activations"], "prep_activations ran"),
        ("fwht", ["matvec_siblings"], "matvec_rows did not run"),
        ("fwht", ["matvec_rows_wide", "prep_activations_residual"], "prep_activations ran"),
        ("fwht", ["matvec_rowsum"], "matvec_rows did not run"),
        (None, [], "no kernel ran on the GPU"),
    ],
)
def test_what_must_and_must_not_run(patches, only, launched, violation):
    expects = {"fwht": ["fwht_rows"], "matvec": ["matvec_rows"], "prep": ["prep_activations"]}
    expectation = Expectation(expects=expects, superseded={"fwht": "prep"})
    found = proof.violations(expectation, arms.legacy(BUILD, patches, only), patches, dict.fromkeys(launched, 1))
    assert [line.split(" in the ")[0] for line in found] == ([violation] if violation else [])
