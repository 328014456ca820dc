"""The rules of the real plan, fence and upload, on the graphs of rules.cpp and upload.cpp."""

import json
import sys

import pytest

from harness import process
from harness.check.pool import FEW_THREADS
from harness.execute import arms

from . import library

SOURCES = [*library.PLAN, library.HERE / "rules.cpp", library.HERE / "upload.cpp", library.CUDA / "layer/gdn-step.cu"]
CALL = """
import ctypes, json, sys
path, name, args = json.loads(sys.argv[1])
getattr(ctypes.CDLL(path), name)(*((ctypes.c_int * len(a))(*a) if isinstance(a, list) else a for a in args))
"""
LEGACY = {"GGML_CUDA_GDN_LEGACY": "1", "GGML_CUDA_UPLOAD_LEGACY": "1"}
CHANGES = {"scale": 1, "scale a view": 2, "copy to a view": 3, "planned add": 4}


@pytest.fixture(scope="module")
def call(cpu_build, tmp_path_factory):
    """Calls a function of the library in a process of its own, and returns what it printed."""
    path = str(library.build(cpu_build, tmp_path_factory.mktemp("rules"), 32, SOURCES))

    def run(name, *args, **variables):
        env = arms.patched(cpu_build).env(**FEW_THREADS, **variables, LD_PRELOAD=path)
        done = process.run([sys.executable, "-c", CALL, json.dumps([path, name, args])], env=env, timeout=120)
        assert done.returncode == 0, done.stderr[-1000:]
        return json.loads(done.stdout)

    return run


def test_products_share_one_quantized_input_and_its_floats_are_left_out(call):
    assert call("products_around_a_change", 0, True) == {"right": True, "quantized": 1, "written": 0}


@pytest.mark.parametrize("planned", [True, False], ids=["planned", "upstream's"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_quantized_input_ends_with_a_write_to_its_floats(call, change, planned):
    assert call("products_around_a_change", CHANGES[change], planned)["right"]


def test_random_graphs_with_writes_in_place_agree_with_the_cpu(call):
    graphs = 400
    seen = call("random_graphs", graphs)
    assert seen["right"]
    assert seen["quantized"] > seen["written"] > graphs


@pytest.mark.parametrize("callback", [True, False])
def test_only_a_callback_makes_the_plan_write_the_last_operands(call, callback):
    assert call("input_of_the_last_product", callback) == {"right": True, "quantized": 1, "written": callback}


def test_a_capture_is_replayed_only_while_the_plan_would_be_the_same(call):
    assert call("replays") == {"again": True, "callback": False, "reader": False, "constant": False}
    assert all(call("replays", **LEGACY).values())


@pytest.mark.parametrize("scan", [False, True], ids=["gated delta net", "scan"])
def test_a_state_with_a_second_reader_is_not_written_to_the_cache_alone(call, scan):
    assert [call("state_fusion", scan, reader) for reader in range(3)] == [True, True, False]
    assert call("state_fusion", scan, 2, **LEGACY)


@pytest.mark.parametrize(
    ("ours", "variables", "fenced"),
    [(0, {}, False), (1, {}, True), (2, {}, True), (1, LEGACY, False)],
    ids=["none", "planned", "outside the plan", "legacy"],
)
def test_attention_has_one_fence_after_any_launch_of_ours(call, tmp_path, ours, variables, fenced):
    log = tmp_path / "launches"
    call("attention_after", ours, EMULATED_LAUNCHES=str(log), **variables)
    launches = log.read_text().split()
    assert launches[launches.index("NEG") + 1 :] == ["FENCE"] * fenced + ["FLASH_ATTN_EXT"] * 2 + ["CONT"]


def upload(call, devices, pipeline, sizes, **variables):
    return call("upload", devices, pipeline, len(sizes), sizes, **variables)


@pytest.mark.parametrize(
    ("sizes", "launches"),
    [([4096, 1, 2, 2, 128, 1], 1), ([127, 1], 1), ([128, 1], 1), ([7999, 1], 1), ([8000, 1], 2), ([3] * 17, 2)],
    ids=["decode step", "smallest", "second", "largest", "too many words", "too many inputs"],
)
def test_one_device_takes_its_small_inputs_together_and_without_a_wait(call, sizes, launches):
    assert upload(call, 1, False, sizes) == {"wrong": 0, "waits": 0, "launches": launches}


def test_a_large_input_and_the_legacy_arm_wait(call):
    assert upload(call, 1, False, [1, 8001, 1]) == {"wrong": 0, "waits": 1, "launches": 1}
    assert upload(call, 1, False, [1, 1], **LEGACY) == {"wrong": 0, "waits": 2, "launches": 0}


@pytest.mark.parametrize("pipeline", [True, False])
def test_a_lagging_second_device_keeps_what_the_first_sent_it(call, pipeline):
    assert upload(call, 2, pipeline, [4, 4, 4])["wrong"] == 0
