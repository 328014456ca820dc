"""Random sequences of operations on the KV cache, through real decode steps."""

import json
from pathlib import Path

import pytest

from harness import process
from harness.build import native

CHANGES = 120

# The overloads of llama_attn_transform::invalidate, as the linker names them.
INVALIDATIONS = {
    "shifts and whole states": "_ZN20llama_attn_transform10invalidateEv",
    "stream copies": "_ZN20llama_attn_transform10invalidateEj",
    "writes": "_ZN20llama_attn_transform10invalidateERKN14llama_kv_cache9slot_infoE",
}


@pytest.fixture(scope="module")
def driver(cpu_build, tmp_path_factory):
    tree = cpu_build.bin.parents[1] / "llama.cpp"
    includes = [f"-I{tree / folder}" for folder in ("include", "src", "ggml/include")]
    libraries = [f"-L{cpu_build.bin}", "-lllama", "-lggml", "-lggml-base"]
    product = tmp_path_factory.mktemp("cache-walk") / "cache-walk"
    source = Path(__file__).with_name("cache-walk.cpp")
    process.output([native.compiler(), "-std=c++17", "-O1", "-o", product, source, *includes, *libraries], "compile")
    return product


@pytest.fixture
def walk(driver, models, run, cpu_build):
    def start(model, cache, type, budget, seed, **variables):
        done = run(driver, cpu_build.bin, models[model], cache, type, budget, seed, CHANGES, **variables)
        assert done.returncode == 0, process.describe_failure(done)
        return json.loads(done.stdout)

    return start


def assert_sound(found):
    assert found["tokens"] > 30
    assert found["aborted"] > 0
    assert found["stale"] == 0
    assert found["prompt_ops"] == 0
    assert found["state_changes"] == 0


@pytest.mark.parametrize("cache", ["unified", "separate"])
@pytest.mark.parametrize(("model", "type", "seed"), [("plain", "f16", 1), ("plain", "q8_0", 2), ("hybrid", "f16", 3)])
def test_the_whole_budget_is_exact_attention(walk, model, cache, type, seed):
    found = walk(model, cache, type, "1", seed)
    assert_sound(found)
    assert found["rows_exact"] == found["rows"]
    # Upstream's op quantizes Q for a quantized K.
    assert found["error"] < {"f16": 1e-4, "q8_0": 0.02}[type]


@pytest.mark.parametrize("cache", ["unified", "separate"])
def test_summaries_stay_fresh_and_are_reused(walk, cache):
    found = walk("plain", cache, "f16", "1/8", 4)
    assert_sound(found)
    assert found["rows_exact"] < 0.7 * found["rows"]
    assert found["error"] > 0.1
    # Each block has a summary in two layers and two heads.
    assert 4 * found["summarized"] < found["summaries"] / 2
    assert 1 < found["memory"] <= 1.1


@pytest.mark.parametrize("event", INVALIDATIONS)
def test_a_missing_invalidation_is_found(walk, preload, event):
    forget = preload(f"void {INVALIDATIONS[event]}() {{}}")
    assert walk("plain", "separate", "f16", "1/8", 4, **forget)["stale"] > 0
