import itertools
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from harness.build.builds import Build
from harness.check import cases, extremes, formats, references, rope, rows
from harness.check.pool import Pool
from harness.execute import arms
from harness.execute.ggml import Backend, Graph, Tensor


@pytest.fixture(scope="module")
def backend(cpu_build: Build) -> Backend:
    return Backend(cpu_build.bin, "CPU")


def test_the_cpu_backend_agrees_with_numpy(cpu_build: Build) -> None:
    with Pool() as pool:
        references.add(pool, [arms.patched(cpu_build)])
        results = pool.results()
    assert all(result.passed and result.cases > 100 for result in results), results


@pytest.mark.parametrize("group", rows.GROUPS)
def test_the_cpu_ops_keep_their_promises_on_rows(backend: Backend, group: str) -> None:
    outcome = references.compare(backend, rows.GROUPS[group](False))
    assert (outcome.problems, outcome.cases >= rows.RANDOM_SHAPES) == ([], True)


def test_the_cpu_top_k_fails_the_strict_order(backend: Backend) -> None:
    unsorted = [case for case in rows.top_k(True) if case[0].startswith("k=40 ") and "fill=normal" in case[0]]
    assert len(references.compare(backend, iter(unsorted)).problems) == len(unsorted) > 0


@pytest.mark.parametrize("group", rows.GROUPS)
def test_one_wrong_value_in_a_row_fails(backend: Backend, group: str, monkeypatch: pytest.MonkeyPatch) -> None:
    def spoil(graph: Graph, tensor: Tensor) -> NDArray[Any]:
        values = read(graph, tensor)
        if tensor.address not in written:
            values.flat[0] = 77 if values.flat[0] == 0 else 0
        return values

    read, write, written = Graph.read, Graph.write, set()
    monkeypatch.setattr(Graph, "read", spoil)
    monkeypatch.setattr(Graph, "write", lambda graph, t, values: (written.add(t.address), write(graph, t, values)))
    for case in itertools.islice(
        (case for case in rows.GROUPS[group](False) if "fill=normal" in case[0] or group == "tri"), 1, 3
    ):
        written.clear()
        assert references.compare(backend, iter([case])).problems


def test_one_wrong_weight_in_the_longest_rows_fails(backend: Backend, monkeypatch: pytest.MonkeyPatch) -> None:
    write = Graph.write

    def write_one_wrong_code(graph: Graph, tensor: Tensor, values: NDArray[Any]) -> None:
        if values.dtype == np.uint8:
            values = values.copy()
            values[-1, -1] ^= 0x80
        write(graph, tensor, values)

    monkeypatch.setattr(Graph, "write", write_one_wrong_code)
    exact = [
        case for case in cases.matvec() if "on_grid=True" in case[0] and case[0].startswith(("type=Q1", "type=Q2_0"))
    ]
    longest = sorted(exact, key=lambda case: int(case[0].split()[1].removeprefix("width=")))[-6:]
    assert len(references.compare(backend, iter(longest)).problems) == len(longest)


def test_stale_input_fails(backend: Backend, monkeypatch: pytest.MonkeyPatch) -> None:
    run, runs = Graph.run, itertools.count()
    monkeypatch.setattr(Graph, "run", lambda graph: next(runs) == 3 or run(graph))
    stale = (case for case in cases.fwht(64) if "after an op" in case[0])
    (problem,) = references.compare(backend, stale).problems
    assert problem.startswith("width=64 after an op")


@pytest.mark.parametrize("fault", [np.nan, 0.0])
def test_an_intermediate_that_is_not_written_fails(
    fault: float, backend: Backend, monkeypatch: pytest.MonkeyPatch
) -> None:
    read, reads = Graph.read, itertools.count()
    monkeypatch.setattr(Graph, "read", lambda graph, tensor: read(graph, tensor) * (fault if next(reads) % 2 else 1))
    outputs = list(itertools.islice((case for case in cases.graphs() if "use=output" in case[0]), len(cases.STAGES)))
    assert len(references.compare(backend, iter(outputs)).problems) == len(outputs)


def test_every_format_runs_with_each_count_of_columns() -> None:
    for small in (False, True):
        seen = {(words[0], words[3]) for words in (name.split() for name, _ in cases.matvec(small=small))}
        assert len(seen) == len(formats.FORMATS) * 8 == 120


@pytest.mark.parametrize("type_name", formats.FORMATS)
def test_one_wrong_block_fails_in_each_format(
    type_name: str, backend: Backend, monkeypatch: pytest.MonkeyPatch
) -> None:
    def write_wrong_codes(graph: Graph, tensor: Tensor, values: NDArray[Any]) -> None:
        if values.dtype == np.uint8:
            values = values.copy()
            values[-1, 8:16] ^= 0x55
        write(graph, tensor, values)

    write = Graph.write
    monkeypatch.setattr(Graph, "write", write_wrong_codes)
    chosen = [case for case in cases.matvec(small=True, longest=512) if case[0].startswith(f"type={type_name} ")][-1:]
    (problem,) = references.compare(backend, iter(chosen)).problems
    assert "values are wrong and 0 not finite" in problem


def test_the_cpu_passes_the_mild_extremes_and_overflows_as_upstream_does(backend: Backend) -> None:
    mild = references.compare(backend, extremes.cases(strict=False, small=True))
    assert (mild.problems, mild.cases > 50) == ([], True)
    hard = (
        case for case in extremes.cases(strict=True, small=True) if "plain fill=block-near-6000 type=Q4_1" in case[0]
    )
    problems = references.compare(backend, hard).problems
    assert len(problems) >= 2 and all(" 0 not finite" not in problem for problem in problems)


def test_far_positions_pass_on_the_cpu_and_fail_one_percent_off(
    backend: Backend, monkeypatch: pytest.MonkeyPatch
) -> None:
    def first_pair_off(graph: Graph, tensor: Tensor) -> NDArray[Any]:
        values = read(graph, tensor)
        values[..., 0] = np.nan_to_num(values[..., 0]).clip(-100, 100) * 1.012
        return values

    right = references.compare(backend, rope.cases())
    assert (right.problems, right.cases) == ([], 24)
    read = Graph.read
    monkeypatch.setattr(Graph, "read", first_pair_off)
    assert len(references.compare(backend, rope.cases()).problems) == 24
