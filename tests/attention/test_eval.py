import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from harness import paths
from harness.attention import config, evaluate, inputs, result, worker
from harness.attention.config import Layout, Setting
from harness.attention.inputs import Capture
from harness.attention.result import EXACT, TORCH, Problem, Result, Row, Shape, Trial
from harness.errors import UserError
from harness.execute.conditions import Conditions
from harness.report import evaluation as report

DEFAULT = Problem(Shape(4096, 256, 1024, 64), 4096, "f16", "uniform")


def row(setting, *errors, ms=1.0):
    trials = [Trial(seed, error, ms * 1e6, 2_000_000) for seed, error in enumerate(errors)]
    return Row(DEFAULT, setting, setting.split()[0], trials=trials, declined=None if trials else "no kernel")


def outcome(*rows):
    return Result(result.KIND, result.FORMAT, "", Conditions("A GPU", "1", {}, None, {}), False, 0.95, rows=list(rows))


def test_accuracy_and_score_follow_their_formulas():
    measured = row("pool", 0.25, 1.5, None, ms=4)
    assert measured.accuracy == pytest.approx(0.75 / 3)
    assert measured.score == pytest.approx(1 / (1.25 * 4 * 2) + 1 / (2.5 * 4 * 2))


def test_a_failing_setting_ranks_below_every_passing_one_and_is_still_reported():
    rows = [
        row("other"),
        row("pool", 1.0, ms=0.001),
        row("refine", 0.049, ms=9),
        row(EXACT, 0.0),
        row("refine x", 0.051),
    ]
    ((_, ranked),) = outcome(*rows).rankings()
    assert [each.setting for each in ranked] == [EXACT, "refine", "pool", "refine x", "other"]
    verdicts = [line.split("  ")[-1].strip() for line in report.of(outcome(*rows)).terminal().splitlines()[-7:-2]]
    assert verdicts == ["passes", "passes", "fails", "fails", "declined: no kernel"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(EXACT, 0.0), row("pool", 1.0), row("refine", 0.03)], None),
        ([row(EXACT, 0.0), row("pool", 0.0), row("refine", 0.06)], "no setting of refine reaches"),
        ([row(EXACT, 0.5), row("refine", 0.0)], "differs from NumPy"),
        ([row(EXACT, 0.0), row("pool", None), row("refine", 0.0)], "not finite"),
        ([row(EXACT, 0.0), row("refine")], "no setting ran (no kernel)"),
    ],
)
def test_what_fails_a_run(harness, tmp_path, rows, message):
    outcome(*rows).save(tmp_path / "r.json")
    shown = harness("report", "r.json")
    assert shown.returncode == (1 if message else 0), shown.stderr
    assert (message or "") in shown.stdout


def test_the_script_runs_the_command(tmp_path):
    script = shutil.copy(paths.PACKAGE.parent / "scripts/eval.sh", tmp_path)
    (tmp_path / "run.sh").write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
    (tmp_path / "run.sh").chmod(0o755)
    assert subprocess.check_output([script, "-o", "a b"], text=True) == "eval|-o|a b|"


def test_the_precheck_runs_the_real_op_and_says_what_it_is(cpu_build, harness, tmp_path):
    ran = harness("eval", "--cpu", "--plots", "the plöts")
    assert ran.returncode == 0, ran.stderr
    assert "CPU precheck" in ran.stdout
    assert "CPU precheck" in (tmp_path / "the plöts/error.svg").read_text()

    (file,) = tmp_path.glob("results/eval-*.json")
    saved = result.load(file)
    assert harness("report", file).stdout == ran.stdout
    assert [problem.masked for problem, _ in saved.rankings()] == [False] * 4 + [True] * 4
    assert ran.stdout.splitlines()[-1].startswith("The fastest setting that passes on all inputs is rotate: ")
    for problem, rows in saved.rankings()[4:]:
        assert (problem.heads, problem.kv_heads) == (4, 2)
        assert {each.setting: each.declined for each in rows}["pool"] == "pool takes no mask"
    for problem, rows in saved.rankings()[:4]:
        errors = {each.setting: [trial.error for trial in each.trials] for each in rows}
        assert max(errors[EXACT]) < 1e-3
        assert min(errors["pool"]) > 0.5
        assert len(set(errors["refine"])) == 2
        # Q and the result in F32, and K and V in their type.
        assert rows[0].trials[0].memory == 256 * 64 * (8 + {"f16": 4, "f32": 8}[problem.type])


def test_refine_passes_at_the_default_shape_on_uniform_inputs(cpu_build, harness, tmp_path):
    shape = ["--shape", "4096,256,1024,64", "--inputs", "uniform", "--type", "f16"]
    ran = harness("eval", "--cpu", *shape, "--trials", 1, "-o", "r.json")
    assert ran.returncode == 0, ran.stderr
    saved = result.load(tmp_path / "r.json")
    assert {each.setting for each in saved.rows if saved.passes(each)} == {EXACT, "refine", "sketch d'=d", "rotate"}


def test_resume_adds_what_a_result_lacks_and_refuses_another_kind_of_run(cpu_build, harness, tmp_path):
    small = ["eval", "--cpu", "--shape", "64,64", "--inputs", "normal", "--trials", 1, "-o", "r.json"]
    assert harness(*small, "--type", "f16").returncode == 0
    first = result.load(tmp_path / "r.json").rows
    assert harness(*small, "--resume").returncode == 0
    both = result.load(tmp_path / "r.json").rows
    assert both[: len(first)] == first
    assert [row.problem.type for row in both] == ["f16"] * len(first) + ["f32"] * len(first)

    refused = harness(*small, "--resume", "--full")
    assert (refused.returncode, "Name a new file" in refused.stderr) == (2, True)
    assert result.load(tmp_path / "r.json").rows == both


def test_a_setting_that_does_not_fit_is_declined_with_the_reason(cpu_build, tmp_path):
    data = replace(config.evaluation(), setting=[Setting("odd", "refine", {"block": 7}), Setting("new", "nope")])
    jobs = evaluate.plan([Layout(Shape(64, 64), queries=1)], ["f32"], ["normal"], 1)
    rows = {r.setting: r for r in evaluate.run(cpu_build, jobs, data, tmp_path / "r.json", precheck=True).rows}
    assert (rows["pool"].options["n_rows"], rows["refine"].options["n_rows"]) == (16, 8)
    assert "divide" in rows["odd"].declined
    assert "no version 'nope'" in rows["new"].declined


@pytest.mark.gpu
def test_the_precheck_shape_on_the_gpu(harness, tmp_path):
    ran = harness("eval", "--shape", "256,64,64,16", "--trials", 2, "-o", "r.json")
    assert ran.returncode == 0, ran.stderr
    saved = result.load(tmp_path / "r.json")
    assert saved.conditions.gpu
    assert all(saved.passes(each) for each in saved.rows if each.is_exact)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--shape", "4096,256,1000,64"], "n' = 1000 does not divide n = 4096"),
        (["--shape", "4096x256"], "is not a shape"),
        (["--heads", "32:8"], "is no count of heads"),
        (["--heads", "6/4"], "4 heads of K and V cannot serve 6"),
        (["--inputs", "unifrom"], "unknown inputs 'unifrom'"),
        (["--inputs", "other.json"], "is no capture"),
        (["-o", "other.json"], "exists"),
        (["--resume"], "Name it with -o"),
        (["--resume", "-o", "other.json"], "is no result of `harness eval`"),
    ],
)
def test_bad_input_gets_one_line(harness, tmp_path, args, message):
    (tmp_path / "other.json").write_text(json.dumps({"format": 1}))
    refused = harness("eval", *args)
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (2, "", 1), refused.stderr
    assert message in refused.stderr


@pytest.mark.parametrize("options", [{"blocks": 16}, {"block": 1.5}])
def test_an_option_that_the_op_cannot_take_is_refused(options):
    with pytest.raises(UserError, match="cannot have block"):
        evaluate.validate([Setting("odd", "refine", options)])


def test_a_capture_joins_the_shapes_that_it_fits(tmp_path):
    heads = np.random.default_rng(0).standard_normal((3, 3, 2000, 64), np.float32)
    Capture(heads, "a model").save(path := tmp_path / "a café.npz")
    layouts = [Layout(shape, queries=1) for shape in config.evaluation().shapes]
    (job,) = evaluate.plan([*layouts, Layout(Shape(64, 64), heads=2)], ["f32"], [str(path)], 10)
    assert (str(job.problem.shape), job.trials, job.source) == ("1024,64,256,16", 3, "a model")
    drawn = inputs.draw(job.problem, 2, Capture.load(path))
    assert np.array_equal(drawn.q[0], heads[2, 0, 1023:1024]) and np.array_equal(drawn.v[0], heads[2, 2, :1024])
    with pytest.raises(UserError, match="--shape 2000,64"):
        evaluate.plan([Layout(DEFAULT.shape)], ["f32"], [str(path)], 10)


def test_a_capture_runs_with_its_own_mask_too_and_one_of_format_1_with_none(tmp_path):
    heads, window = np.ones((1, 3, 6, 64), np.float32), np.array([[[max(i - 1, 0), i] for i in range(6)]])
    Capture(heads, "", window).save(tmp_path / "new.npz")
    np.savez(tmp_path / "old.npz", format=1, heads=heads, source="a model")
    names = [str(tmp_path / name) for name in ("old.npz", "new.npz")]
    jobs = evaluate.plan([Layout(Shape(4, 64), queries=2)], ["f16"], names, 1)
    old, plain, masked = (inputs.draw(job.problem, 0, Capture.load(job.capture)).mask for job in jobs)
    assert old is None and plain is None
    assert (masked == 0).tolist() == [[False, True, True, False], [False, False, True, True]]

    Capture(heads, "", window[:, 1:]).save(tmp_path / "bad.npz")
    with pytest.raises(UserError, match="masks do not fit"):
        Capture.load(tmp_path / "bad.npz")


def test_a_causal_problem_has_the_last_queries_of_each_head():
    drawn = inputs.draw(Problem(Shape(3, 8), 2, "f32", "normal", heads=4, kv_heads=2, masked=True), 0, None)
    assert (drawn.q.shape, drawn.k.shape) == ((4, 2, 8), (2, 3, 8))
    assert drawn.mask.tolist() == [[0, 0, -np.inf], [0, 0, 0]]


def test_the_last_line_names_the_fastest_setting_that_passes_everywhere():
    first = [
        row(EXACT, 0.0, ms=4),
        row(TORCH, 0.0, ms=2),
        row("pool", 0.0),
        row("refine", 0.0, ms=4),
        row("rotate", 0.0),
    ]
    second = [row(EXACT, 0.0, ms=8), row("pool", 0.5), row("refine", 0.0, ms=4), row("rotate", 0.0)]
    second = [replace(each, problem=replace(DEFAULT, inputs="normal")) for each in second]
    last = report.of(outcome(*first, *second)).terminal().splitlines()[-1]
    assert last.endswith("is rotate: 4.00x the speed of the fastest exact row, from 2.00x to 8.00x.")
    assert report.of(outcome(*first, *second[:2])).terminal().endswith("No setting passes on all inputs.\n")


def test_the_error_is_relative_in_the_frobenius_norm():
    assert worker.relative_error(np.array([[3.0, 1], [0, 4]]), np.array([[3.0, 0], [0, 4]])) == 0.2
    assert worker.relative_error(np.array([np.nan]), np.ones(1)) is None


def test_a_shape_past_the_limits_is_refused_and_leaves_no_file(harness, tmp_path):
    refused = harness("eval", "--shape", "10000000,128", "-o", "r.json")
    assert (refused.returncode, "past the limits" in refused.stderr) == (2, True)
    assert not (tmp_path / "r.json").exists()
