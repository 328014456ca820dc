"""The comparison of graphs with the CPU passes a right backend, and fails each kind of forgotten reader or writer."""

import ctypes

import pytest

from harness.build.builds import Build
from harness.check import fusions, references, twin
from harness.check.scheduled import ScheduledGraph
from harness.execute.ggml import Backend


class TwoCpus(Backend):
    """A second CPU behind the first. The scheduler keeps them apart only if their buffer types differ."""

    def __init__(self, folder):
        super().__init__(folder, "CPU")
        self.handles.append(self._start("CPU"))
        for handle in self.handles:
            ctypes.CDLL(str(folder / "libggml-cpu.so")).ggml_backend_cpu_set_n_threads(ctypes.c_void_p(handle), 1)
        real = self.invoke("backend_cpu_buffer_type", returns=ctypes.c_void_p)
        self.copy = ctypes.create_string_buffer(ctypes.string_at(real, 256))
        self.types = (ctypes.c_void_p * 2)(real, ctypes.addressof(self.copy))

    def invoke(self, name, *args, **options):
        if name == "backend_sched_new" and len(self.handles) == 2:
            args = (args[0], self.types, *args[2:])
        return super().invoke(name, *args, **options)


@pytest.fixture(scope="module")
def backend(cpu_build: Build) -> Backend:
    return TwoCpus(cpu_build.bin)


def hazards(word: str) -> list:
    return [case for case in fusions.hazards(attention=True) if case[0].startswith(word)]


def test_the_cpu_passes_the_random_graphs_and_the_known_hazards(backend: Backend) -> None:
    for cases in (fusions.random_graphs(small=True), fusions.hazards(attention=True)):
        outcome = references.compare(backend, cases)
        assert (outcome.problems, outcome.cases > 60) == ([], True)


def test_a_product_of_the_value_before_a_write_fails(backend: Backend, monkeypatch: pytest.MonkeyPatch) -> None:
    def without_the_write(builder, name, *args, **options):
        lost = name == "scale_inplace" and not builder._reference
        return node(builder, name, *((args[0], 1.0) if lost else args), **options)

    node = twin.Builder._node
    monkeypatch.setattr(twin.Builder, "_node", without_the_write)
    problems = references.compare(backend, iter(hazards("write"))).problems
    assert len(problems) == len(hazards("write"))
    assert "n2=scale_inplace(n0)" in problems[0]
    assert (
        len(references.compare(backend, (c for c in fusions.random_graphs(small=True) if "glu" in c[0])).problems) > 0
    )


@pytest.mark.parametrize(("word", "when"), [("reader", "after the change"), ("callback", "in the callback")])
def test_an_unwritten_norm_fails(word: str, when: str, backend: Backend, monkeypatch: pytest.MonkeyPatch) -> None:
    def stale(graph, tensor):
        on_device = graph._backend is backend
        return values(graph, tensor) * (0 if on_device and tensor.shape[0] == 512 else 1)

    values = ScheduledGraph.values
    monkeypatch.setattr(ScheduledGraph, "values", stale)
    problems = references.compare(backend, iter(hazards(word))).problems
    assert len(problems) == len(hazards(word)) and all(when in problem for problem in problems)


def test_a_late_reader_splits_the_graph_and_moves_no_node(backend: Backend, monkeypatch: pytest.MonkeyPatch) -> None:
    """CUDA replays only a graph whose nodes and memory are where they were."""

    def run_and_look(graph):
        run(graph)
        if graph._backend is backend:
            nodes = [backend.invoke("graph_node", graph._graph, index, returns=ctypes.c_void_p) for index in range(3)]
            places = [(node, backend.invoke("get_data", node, returns=ctypes.c_void_p)) for node in nodes]
            seen.append((backend.invoke("backend_sched_get_n_splits", graph._scheduler, returns=ctypes.c_int), places))

    run, seen = ScheduledGraph.run, []
    monkeypatch.setattr(ScheduledGraph, "run", run_and_look)
    assert references.compare(backend, iter(hazards("reader")[:1])).problems == []
    assert [splits for splits, _ in seen] == [1, 1, 1, 2, 2, 2]
    assert seen[0][1] == seen[-1][1]
