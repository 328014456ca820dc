"""What op rows read: fills, the share of bytes, and PyTorch's arguments."""

import numpy as np
import pytest

from harness.errors import UserError
from harness.execute import arms
from harness.execute.ggml import Backend
from harness.measure import fills, op_worker, suites
from harness.measure.programs import Programs
from harness.models import mixes, writer

GRAPH = """
defaults = { fill = "normal", k = 3 }
inputs = [{ name = "x", shape = ["n", "rows"], fill = "fill", read = 0.5 }]
nodes = [{ name = "y", call = "top_k", args = ["x", "k"] }]
"""
SUITE = """
samples = 2
[[op]]
name = "top {k} {fill}"
graph = "top"
max_copies = 2
torch = ["topk", "x", "k", { dim = -1, sorted = true }]
cases = [{ n = 100, rows = 2 }, { n = 100, rows = 2, k = 2, fill = "descending" }]
"""
VOCABULARY = 248_320


@pytest.fixture
def cases(bench):
    def load(graph=GRAPH):
        (bench / "graphs").unlink()
        (bench / "graphs").mkdir()
        (bench / "graphs" / "top.toml").write_text(graph)
        (bench / "mine.toml").write_text(SUITE)
        return [row.case for row in suites.load("mine").rows]

    return load


def test_each_fill_is_what_its_name_says_over_a_whole_vocabulary():
    rows = {fill: np.resize(fills.pattern(fill, VOCABULARY), (10, VOCABULARY)) for fill in fills.KINDS}
    assert (np.diff(rows["ascending"]) > 0).all()
    assert (np.diff(rows["descending"]) < 0).all()
    assert [len(np.unique(rows[fill])) for fill in ("constant", "signs", "ties")] == [1, 2, 4]
    assert np.isneginf(rows["masked"]).mean(axis=1) == pytest.approx(0.99, abs=0.002)
    assert all(len(np.unique(row)) > 0.99 * VOCABULARY for row in rows["normal"])


def test_a_case_chooses_its_fill_and_pytorchs_arguments(cases):
    assert [(case.graph.inputs[0].fill, case.torch) for case in cases()] == [
        ("normal", ["topk", "x", 3, {"dim": -1, "sorted": True}]),
        ("descending", ["topk", "x", 2, {"dim": -1, "sorted": True}]),
    ]


@pytest.mark.parametrize(("old", "new", "message"), [('"normal"', '"sorted"', "none of: normal"), ("0.5", "2", "read")])
def test_a_bad_input_is_named(cases, old, new, message):
    with pytest.raises(UserError, match=message):
        cases(GRAPH.replace(old, new))


def test_only_the_share_that_must_be_read_counts(cases, cpu_build):
    timings = Programs(arms.patched(cpu_build), 120).time_ops(cases())
    assert [timing.bytes for timing in timings] == [400 + 24, 400 + 16]


def test_pytorch_gets_the_fill_and_the_arguments(cases):
    pytest.importorskip("torch")
    from harness.measure import torch_worker

    case = cases()[1]
    _, indices = torch_worker.call(case.torch, {"x": torch_worker.filled(case.graph.inputs[0], "cpu")})
    assert indices.tolist() == [[0, 1], [0, 1]]


def test_every_format_of_the_suite_is_filled_with_valid_blocks(cpu_build):
    types = {row.case.graph.inputs[0].type for row in suites.load("formats").rows}
    assert {name.upper() for name in types} == set(mixes.QUANTIZED) - {"IQ3_S"}
    backend, expected = Backend(cpu_build.bin, "CPU"), fills.pattern("normal", 0)
    for name in types:
        values = writer.decode(op_worker._pattern(backend, name, "normal", 0).reshape(len(expected), -1), name.upper())
        assert np.isfinite(values).all()
        assert np.corrcoef(values[0], expected[0])[0, 1] > 0.5, name


def test_a_few_values_fill_a_large_tensor_in_a_few_copies(cpu_build, monkeypatch):
    backend, values = Backend(cpu_build.bin, "CPU"), np.arange(3.0)
    with backend.graph() as graph:
        x = graph.tensor("f32", [1000, 1000])
        graph.allocate([graph.call("scale", x, 1.0)])
        invoke, calls = graph._invoke, []
        monkeypatch.setattr(graph, "_invoke", lambda *args, **options: calls.append(args) or invoke(*args, **options))
        graph.tile(x, backend.encode("f32", values))
        assert len(calls) < 10
        np.testing.assert_array_equal(graph.read(x), np.resize(values, (1000, 1000)))
