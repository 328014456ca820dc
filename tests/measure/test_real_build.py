"""The binding, the workers and the whole A/B, on real binaries."""

import json
import os
import shutil
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import scipy.linalg

from harness import process
from harness.build import gpu
from harness.cli.main import main
from harness.errors import CheckFailed
from harness.execute import arms
from harness.execute.ggml import HINT_HADAMARD, Backend
from harness.execute.workers import python_path
from harness.measure import profile, result, suites
from harness.measure.graphs import GraphSpec, Input, Node, OpCase
from harness.measure.programs import Programs
from harness.measure.timing import Request
from harness.models import synth
from harness.report.analysis import findings

SMALL = {"n": 512, "rows": 2, "block": 512}


def ab(capsys, path, *args):
    with pytest.raises(SystemExit) as ending:
        main(["ab", "--legacy", "-o", str(path), *args])
    printed = capsys.readouterr()
    assert ending.value.code == 0, printed
    return printed.out, findings(result.load(path))


@pytest.mark.parametrize("reuse_memory", [False, True])
def test_the_binding_computes_what_numpy_does(cpu_build, reuse_memory):
    random = np.random.default_rng(0)
    values, weights = random.standard_normal((3, 64)), random.integers(-1, 2, (5, 64))
    with Backend(cpu_build.bin, "CPU").graph() as graph:
        h, w = graph.tensor("f32", [64, 64], weight=True), graph.tensor("q2_0", [64, 5], weight=True)
        x = graph.tensor("f32", [64, 3])
        y = graph.call("mul_mat", w, graph.call("mul_mat", h, graph.call("scale", x, 0.5), hint=HINT_HADAMARD))
        graph.allocate([y], reuse_memory=reuse_memory)
        graph.write(x, values)
        graph.write(w, weights)
        graph.run()
        np.testing.assert_allclose(graph.read(y), 0.5 * values @ scipy.linalg.hadamard(64) / 8 @ weights.T, atol=0.1)


def test_the_worker_runs_every_graph_and_counts_its_bytes(cpu_build):
    sizes = {
        "fwht": 2 * 4096,
        "signs-fwht": 2 * 4096 + 2048,
        "matvec": 288 + 2048 + 8,
        "swiglu": 2 * 288 + 2048 + 8,
        "norm-matvec": 288 + 3 * 2048 + 8,
    }
    cases = [
        OpCase(name, suites.load_graph(name).bind(SMALL | {"blocks": 2 if name == "signs-fwht" else 1}), 3)
        for name in sizes
    ]
    request = json.dumps(asdict(Request(str(cpu_build.bin), "CPU", cases, "trace")))
    env = arms.patched(cpu_build).env(**python_path())
    completed = process.run([sys.executable, "-m", "harness.measure.op_worker"], env=env, input=request)
    assert {line["name"]: line["bytes"] for line in map(json.loads, completed.stdout.splitlines())} == sizes


def test_a_row_that_ggml_declines_is_named(cpu_build):
    case = OpCase("odd", suites.load_graph("matvec").bind({"n": 100, "rows": 2}), 2)
    with pytest.raises(CheckFailed, match="cannot run 'odd': a row of 100 is not a whole number of q2_0 blocks"):
        Programs(arms.patched(cpu_build), 120).time_ops([case])


def test_a_call_that_the_build_lacks_is_named(cpu_build):
    graph = suites.load_graph("scale").bind({"n": 1})
    case = OpCase("new", replace(graph, nodes=[replace(graph.nodes[0], call="new_op")]), 1)
    with pytest.raises(CheckFailed, match="this build has no ggml_new_op"):
        Programs(arms.patched(cpu_build), 120).time_ops([case])


@pytest.mark.usefixtures("cpu_build")
def test_with_no_gpu_the_pipeline_runs_on_the_cpu_and_gives_no_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "detect", lambda: None)
    printed, rows = ab(capsys, tmp_path / "run.json")
    assert "No CUDA patch was exercised" in printed
    assert [found.row.name for found in rows] == [row.name for row in suites.load("smoke").rows]
    assert all(found.is_complete() and found.verdict() == "no verdict" for found in rows)
    assert rows[0].result.checks


@pytest.mark.usefixtures("cpu_build")
def test_a_users_model_may_have_spaces_and_accents_in_its_path(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "detect", lambda: None)
    model = tmp_path / "mon modèle.gguf"
    model.symlink_to(synth.ensure("tiny"))
    _, (found,) = ab(capsys, tmp_path / "run.json", "-m", str(model), "--rows", "tg16", "--unchecked")
    assert found.row.name == "mon modèle.gguf tg16"
    assert 0 < found.row.bytes < model.stat().st_size


@pytest.mark.gpu
def test_cupti_sees_each_op_row_and_each_decode_step(gpu_build):
    programs = Programs(arms.patched(gpu_build), 120)
    scale = OpCase("scale", suites.load_graph("scale").bind({"n": 1}), 1)
    traces = programs.trace_ops([scale, replace(scale, name="again")])
    assert [[launch.name for launch in launches if launch.is_kernel] for launches in traces] == [["scale_f32"]] * 2
    steps = profile.decode_steps(programs, synth.ensure("tiny-folded"), dependent_launch=False)
    assert len({len(step) for step in steps}) == 1


def test_a_chosen_suite_is_validated_even_where_it_cannot_be_timed(cpu_build, bench, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpu, "detect", lambda: None)
    graphs = (bench / "graphs").resolve()
    (bench / "graphs").unlink()
    shutil.copytree(graphs, bench / "graphs")
    (bench / "graphs/mine.toml").write_text((graphs / "scale.toml").read_text().replace('"scale"', '"scael"'))
    suite = 'samples = 2\n[[op]]\nname = "{}"\ngraph = "{}"\nmax_copies = 2\ncases = [{{ n = 8 }}]\n'
    for name, graph in (("smoke", "scale"), ("good", "scale"), ("bad", "mine")):
        (bench / f"{name}.toml").write_text(suite.format(name, graph))

    for name, status, message in (("bad", "2", "has no ggml_scael"), ("good", "0", "1 rows need a GPU")):
        with pytest.raises(SystemExit, match=status):
            main(["ab", "--legacy", "--unchecked", "--suite", name, "-o", str(tmp_path / f"{name}.json")])
        assert message in capsys.readouterr().err


def test_a_failed_assertion_is_quoted_whatever_a_debugger_would_print(cpu_build, tmp_path, monkeypatch):
    (tmp_path / "gdb").write_text("#!/bin/sh\nseq 100\nseq 100 >&2\n")
    (tmp_path / "gdb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    graph = GraphSpec([Input("x", [4]), Input("y", [3])], [Node("z", "add", ["x", "y"])])
    with pytest.raises(CheckFailed, match=r"GGML_ASSERT\(ggml_can_repeat"):
        Programs(arms.patched(cpu_build), 120).time_ops([OpCase("add", graph, 1)])
