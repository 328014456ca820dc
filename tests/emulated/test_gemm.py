"""The real source of the products with many columns, and of experts, on an emulated Hopper."""

import pytest

from harness.check import backend_ops
from harness.source.series import Selection

from .test_matvec import decode_a_few_steps, hold_references, run_cases


@pytest.mark.parametrize("op", ["GEMM_STEP", "GEMM_PROMPT", "GEMM_STEP_FAULT,GEMM_PROMPT_FAULT"])
def test_every_format_agrees_with_the_cpu(emulate, op):
    emulator = emulate()
    assert run_cases(emulator, op) == emulator.count("PLANNED") > 0
    assert (emulator.count("MUL_MAT"), emulator.count("RMS_NORM"), emulator.count("SWIGLU")) == (0, 0, 0)


def test_a_small_product_with_nothing_to_fuse_is_left_to_the_few_row_mmq(emulate):
    emulator, chosen = emulate(EMULATED_MMQ_FEW="1"), Selection("GEMM_STEP,GEMM_STEP_FAULT", "^type=q4_K,.*small=1")
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, chosen)))
    assert outcome.problems == []
    assert 1 == emulator.count("MUL_MAT") < outcome.cases


@pytest.mark.parametrize(("group", "case"), [("wide", ""), ("extremes", "columns=8"), ("hazards", "")])
def test_the_references_hold(emulate, group, case):
    assert hold_references(emulate(), group, "--bf16", "5", "--case", case) == []


def test_bf16_shows_unless_it_is_allowed_for(emulate):
    assert len(hold_references(emulate(), "wide", "--case", "type=Q4_K")) == 1


def test_a_feed_forward_block_is_three_launches(emulate):
    """The input in BF16, up and gate, which write the next input, and down with the residual."""
    emulator = emulate()
    chosen = Selection("GEMM_STEP", "k=256,m=256,")
    assert backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, chosen))).problems == []
    assert {tuple(graph) for graph in emulator.graphs()} == {("PLANNED",) * 3}


@pytest.mark.parametrize("op", ["EXPERTS,EXPERTS_FAULT", "EXPERTS_SKIPPED"])
def test_a_layer_of_experts_agrees_with_the_cpu(emulate, op):
    emulator = emulate()
    assert run_cases(emulator, op) == emulator.count("PLANNED") > 0
    assert [op for op in ("MUL_MAT_ID", "ARGSORT", "ADD_ID", "ADD", "SOFT_MAX") if emulator.count(op)] == []


def test_other_cards_take_the_experts_of_a_few_tokens_alone(emulate):
    emulator = emulate(GGML_CUDA_PORTABLE="1")
    chosen = Selection("EXPERTS", "type=q4_0,k=96,m=32,")
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, chosen)))
    assert outcome.problems == []
    assert emulator.count("MUL_MAT_ID") == outcome.cases / 3


@pytest.mark.parametrize("op", ["EXPERTS,EXPERTS_FAULT", "EXPERTS_SKIPPED"])
def test_other_cards_load_every_format_of_experts_through_rings(emulate, op):
    emulator = emulate(GGML_CUDA_PORTABLE="1")
    outcome = backend_ops.judge(emulator.run(backend_ops.command(emulator.arm, Selection(op, ",n=1,.*small=1"))))
    assert outcome.problems == []
    assert outcome.cases == emulator.count("PLANNED") > 0


@pytest.mark.parametrize("model", ["tiny-qwen3moe", "tiny-qwen35moe", "tiny-gpt-oss"])
def test_the_pass_matches_the_experts_of_a_model(cpu_build, emulate, model, tmp_path):
    emulator = emulate()
    step = decode_a_few_steps(cpu_build, emulator, model, tmp_path)
    assert [op for op in ("MUL_MAT", "MUL_MAT_ID", "ARGSORT", "SWIGLU", "SIGMOID") if op in step] == []
    assert emulator.count("MUL_MAT_ID") == 0  # nor in the prompt
