"""Served rows on a scripted server: their figures and their failures."""

import itertools
import time

import pytest

from harness.execute import arms, server
from harness.measure import suites
from harness.measure.programs import Programs

SUITE = """
samples = 2

[[serve]]
models = ["tiny-tied"]
slots = [3]
tokens = 8
backend_sampling = true
request = { top_k = 20, top_p = 0.95 }
expects = { matvec = ["matvec_rows"] }
"""


@pytest.fixture
def serve(rig, bench, is_running):
    """Runs the suite, and checks that every server has gone."""

    def run(fault, *args):
        (bench / "serve.toml").write_text(SUITE)
        rig.script(fault=fault)
        status = rig.ab("--suite", "serve", *args)
        pids = (rig.folder / "patched" / "servers.log").read_text().split()
        assert not any(is_running(int(pid)) for pid in pids)
        return status

    return run


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "exited with status 1:\n  listening on"),
        ("no model", "failed to load model"),
        ("refuse", "answered with status 500"),
        ("stop early", "generated [7, 7, 7] tokens"),
        ("hang", "still running after 3 s"),
        ("fall back", "matvec_rows did not run in the patched arm"),
    ],
)
def test_a_faulty_server_fails_its_row(rig, serve, fault, message):
    assert serve(fault, "--timeout", "3" if fault == "hang" else "60") == 1
    assert message in rig.out


def test_ctrl_c_leaves_no_server(rig, serve):
    assert serve("interrupt") == 130
    assert rig.result().rows[0].unproven == {"legacy": [], "patched": []}


def test_a_rate_counts_the_tokens_of_all_slots_and_drops_the_first_request(rig, bench, monkeypatch):
    (bench / "serve.toml").write_text(SUITE)
    (row,) = suites.load("serve").rows
    monkeypatch.setattr(time, "perf_counter_ns", itertools.accumulate([0, 9999, 0, 240, 0, 480]).__next__)
    programs = Programs(arms.patched(rig.build()), 60)
    assert [[each.ns for each in rounds] for rounds in programs.time_server(rig.folder, [row.test])] == [[10, 20]]


def test_clients_that_stream_share_a_server_and_report_their_waits(rig, bench):
    entry = '[[serve]]\nmodels = ["tiny-tied"]\nflags = "-np 4"\nclients = [1, 3]\ntokens = 8\nturns = 2\n'
    (bench / "serve.toml").write_text(f"samples = 2\n{entry}")
    rig.script()
    rig.ab("--suite", "serve", "--max-samples", "2")
    rows = rig.result().rows
    assert [(row.name, row.error) for row in rows] == [(f"tiny-tied stream8x{n} -np 4", None) for n in (1, 3)]
    assert all(sample.first_token_ns > 0 for row in rows for sample in row.samples["patched"])
    assert "99th percentile between tokens, patched" in rig.out
    traced, timed = 4, 4
    assert len((rig.folder / "patched" / "servers.log").read_text().split()) == traced + timed


def test_a_build_with_no_server_is_refused(rig, bench):
    (bench / "serve.toml").write_text(SUITE)
    (rig.folder / "patched" / server.PROGRAM).unlink()
    assert rig.ab("--suite", "serve") == 2
    assert "carries no llama-server" in rig.err
