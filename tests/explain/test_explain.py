"""`harness explain`, and its conditions against what ran on a GPU."""

import re
from dataclasses import replace
from functools import cache

import pytest

from harness import paths
from harness.check import plan
from harness.cli.main import main
from harness.execute import trace
from harness.execute.arms import PATCHED
from harness.explain import published
from harness.models import conditions, synth
from harness.models.facts import Facts
from harness.source import series

SERIES = series.load()
NEEDS = {patch.name: needs for patch in SERIES.patches if (needs := conditions.load(SERIES, patch.name))}
UBATCH = 512
facts = cache(Facts.of_shape)


def test_the_conditions_say_which_kernels_the_published_traces_hold():
    """Both ways, in decode steps of one token, and in prompts for the products that take no such steps."""
    wrong, seen = [], set()
    for path, spec, found in published.rows():
        test = re.fullmatch(rf"{spec} (?:tg128|pp(\d+))", found.row.name)
        for name, kernels in found.result.flipped.items() if test and found.row.kernels else ():
            needs, tokens = NEEDS.get(name), min(int(test[1] or 1), UBATCH)
            if needs and kernels and not needs.only_with and (tokens == 1 or not needs.takes(1)):
                ran = any(trace.ran(kernel, found.row.kernels[PATCHED]) for kernel in kernels)
                seen.add(ran)
                applies = needs.takes(tokens) and not needs.objection(facts(spec), "90")
                # Whether a prompt's attention is large enough to pay is not in the file.
                if ran != applies and (ran or tokens == 1 or needs.reads):
                    wrong.append((path.name, found.row.name, name, ran))
    assert wrong == []
    assert seen == {True, False}


def test_every_patch_that_check_demands_of_a_model_applies_to_it():
    demanded = [(variant.model, name) for variant in plan.load().variants for name in variant.expect if name in NEEDS]
    assert len(demanded) > 50
    assert [(spec, name) for spec, name in demanded if NEEDS[name].objection(facts(spec), "90")] == []


def test_the_types_are_those_that_have_a_format():
    formats = paths.data("ggml_kernels").glob("cuda/quant/formats/*.cuh")
    assert set(NEEDS["matvec"].reads.types) == {path.stem.upper() for path in formats}


def test_each_file_of_conditions_belongs_to_a_patch():
    assert {path.stem for path in paths.data("patches").glob("conditions/*")} == set(NEEDS)


@pytest.mark.parametrize("spec", ["tiny-576-folded", "tiny-qwen35moe"])
def test_a_file_has_the_facts_of_its_shape(spec):
    of_file = Facts.of_file(synth.ensure(spec))
    assert of_file.read_by_a_token() == facts(spec).read_by_a_token()
    verdicts = [[needs.objection(each, "90") for needs in NEEDS.values()] for each in (of_file, facts(spec))]
    assert verdicts[0] == verdicts[1]


def test_a_token_reads_its_own_experts_and_one_row_of_the_embedding():
    model = facts("tiny-qwen3moe")
    read = {tensor.name: nbytes / tensor.nbytes for tensor, nbytes in model.read_by_a_token().items()}
    assert (read["blk.0.ffn_up_exps.weight"], read["output.weight"], read.get("token_embd.weight")) == (4 / 16, 1, None)
    assert "token_embd.weight" in {tensor.name for tensor in facts("tiny-gemma3").read_by_a_token()}


def test_a_head_that_no_kernel_has_is_named():
    model = facts("tiny-llama")
    keys = {key: value for key, value in model.keys.items() if not key.endswith("y_length")} | {"embedding_length": 384}
    assert "heads of 64" in NEEDS["fattn-split"].objection(Facts.of("llama", keys, model.tensors), "90")
    assert NEEDS["fattn-split"].objection(replace(model, tensors=[]), "90") is None


@pytest.fixture
def explain(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main(["explain", *map(str, args)])
        return ending.value.code, re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


def test_the_answer_depends_on_the_file_and_the_card(explain):
    _, said = explain("llama-8b-q4_k_m", "--arch", "8.9")
    assert all(f"\n{patch.name} " in said for patch in SERIES.patches if patch.toggle)
    assert "\nmatvec yes " in said
    assert "\ngdn no the model has no gated delta net" in said
    assert "\ngemm-prompt no it needs sm_90\n" in said
    assert "reads 4,617 MB of weights, and our products would read 100.0%" in said
    assert re.search(r"result is llama-8b-q4_k_m with random weights, measured on an NVIDIA H\d00", said)

    _, said = explain("llama-8b-q4_k_m", "--arch", "75")
    assert "\nmatvec no it needs sm_80 or later" in said
    assert "would read 0.0%" in said

    _, said = explain(synth.ensure("tiny-f16"), "--arch", "90")
    assert "\nmatvec no it takes none of these weights' types: F16" in said


def test_bad_input_is_refused(explain, tmp_path, handmade, monkeypatch):
    (tmp_path / "notes.gguf").write_text("no model")
    assert explain(tmp_path / "notes.gguf", "--arch", "90")[0] == 2
    assert explain(handmade(tmp_path / "é bare.gguf"), "--arch", "90")[0] == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, said = explain("tiny")
    assert status == 2
    assert "Name a card with --arch" in said
