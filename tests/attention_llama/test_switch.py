"""`--attn-transform` and its variables in the real tools."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from harness import process
from harness.build.native import DECODE_LOGITS
from harness.execute import arms, server
from harness.measure import suites
from harness.measure.programs import Programs
from harness.source import series

DEPTH, STEPS = 400, 8
ON = ("--attn-transform", "1/8", "--attn-transform-min", "256")
PROMPT_ON = ("--attn-transform-prompt", "on", *ON[2:])
# A step's result has one query in each slice. The first field of the parameters is the thread.
COUNT_NODES = """
long write(int, const void *, unsigned long);
bool ggml_is_matrix(const void *);
void ggml_compute_forward_attn(const int * parameters, void * node) {
    const char * ggml_op_desc(const void *);
    if (*parameters == 0 && strcmp(ggml_op_desc(node), "ATTN_TRANSFORM") == 0) {
        ggml_is_matrix(node) ? write(2, "<step>", 6) : write(2, "<prompt>", 8);
    }
    ((decltype(&ggml_compute_forward_attn)) dlsym(dlopen("libggml-cpu.so", RTLD_NOW), __func__))(parameters, node);
}
"""
NO_OP = """
const char * ggml_op_desc(const void *);
bool ggml_backend_dev_supports_op(void * device, const void * op) {
    const auto real = (decltype(&ggml_backend_dev_supports_op)) dlsym(RTLD_NEXT, __func__);
    return strncmp(ggml_op_desc(op), "ATTN_", 5) != 0 && real(device, op);
}
"""
# Upstream's tools exit without waiting for their log's thread, and the totals are among its last lines.
FLUSH_LOG = """
extern "C++" {
struct common_log * common_log_main();
void common_log_flush(struct common_log *);
}
void llama_free(void * context) {
    ((decltype(&llama_free)) dlsym(RTLD_NEXT, __func__))(context);
    common_log_flush(common_log_main());
}
"""


@pytest.fixture
def bench(run, models):
    def start(*flags, **variables):
        common = ["-m", models["plain"], "-t", "1", "-r", "1", "-p", "0", "-n", STEPS, "-d", DEPTH, "-o", "jsonl"]
        return run("llama-bench", *common, *flags, **variables)

    return start


@pytest.fixture
def complete(run, models, preload):
    def start(*flags, stand_in="", **variables):
        variables |= preload(FLUSH_LOG + stand_in)
        common = ["-m", models["plain"], "-t", "1", "-c", "1024", "-n", STEPS + 1, "--temp", "0", "--ignore-eos"]
        return run("llama-completion", *common, "-no-cnv", "-v", "-p", "#" * DEPTH, *flags, **variables)

    return start


def rows(done):
    assert done.returncode == 0, process.describe_failure(done)
    return [(row["attn_transform"], row["n_transformed"]) for row in map(json.loads, done.stdout.splitlines())]


def totals(done):
    """Tokens, exact rows and all rows from the last line of the log."""
    assert done.returncode == 0, process.describe_failure(done)
    found = re.findall(r"attn_transform: (\d+) tokens transformed, (\d+) of (\d+) rows exact", done.stderr)
    return tuple(map(int, found[-1])) if found else None


def test_llama_bench_counts_the_transformed_tokens(bench):
    assert rows(bench()) == [("off", 0)]
    assert rows(bench("--attn-transform", "0.25,off,64", *ON[2:])) == [("0.25", STEPS), ("off", 0), ("64", STEPS)]
    assert rows(bench(LLAMA_ATTN_TRANSFORM="1/4", LLAMA_ATTN_TRANSFORM_MIN="0")) == [("1/4", STEPS)]


def test_a_row_at_depth_is_transformed_in_the_patched_arm_alone(cpu_build, models, monkeypatch):
    real_run, finished = process.run, []
    monkeypatch.setattr(
        process, "run", lambda *args, **options: finished.append(real_run(*args, **options)) or finished[-1]
    )
    test = suites.Test.parse(f"tg{STEPS}").within(suites.Context(DEPTH, "q8_0", "1/8"))
    for arm in (arms.patched(cpu_build), arms.legacy(cpu_build, series.load())):
        ((first, second),) = Programs(arm, 600).time_model(models["plain"], [test])
        assert min(first, second) > 0
    lines = [json.loads(done.stdout) for done in finished]
    assert [(line["n_depth"], line["type_v"]) for line in lines] == [(DEPTH, "q8_0")] * 2
    assert [line["n_transformed"] for line in lines] == [3 * STEPS, 0]


@pytest.mark.parametrize("model", ["plain", "hybrid"])
def test_copies_of_a_prompt_fill_the_cache_to_the_depth(run, models, tmp_path, model):
    def logits(depth, **variables):
        size = ["--prompt", 64, "--depth", depth, "--cache", "q8_0", "--steps", 2]
        done = run(DECODE_LOGITS, "--device", "CPU", "--model", models[model], *size, "--out", out, **variables)
        assert done.returncode == 0, process.describe_failure(done)
        return out.read_bytes()

    # The switch acts from its minimum length on, so it shows how long the sequence is.
    out = tmp_path / "logits"
    exact = logits(512)
    assert logits(512, LLAMA_ATTN_TRANSFORM="1/8", LLAMA_ATTN_TRANSFORM_MIN="515") == exact
    assert logits(512, LLAMA_ATTN_TRANSFORM="1/8", LLAMA_ATTN_TRANSFORM_MIN="514") != exact


def test_a_row_can_fill_its_cache_with_copies(cpu_build, models):
    test = suites.Test.parse(f"tg{STEPS}").within(suites.Context(256, "q8_0", "1/8", prompt=64))
    (steps,) = Programs(arms.patched(cpu_build), 600).time_model(models["plain"], [test])
    assert len(steps) == STEPS


def test_the_minimum_length_is_that_of_the_sequence(bench):
    assert rows(bench("--attn-transform", "1/8")) == [("1/8", 0)]
    assert rows(bench(*ON[:3], DEPTH + STEPS - 2)) == [("1/8", 3)]


@pytest.mark.parametrize(("budget", "blocks"), [("1/8", 4), ("100", 7)])
def test_the_first_block_and_the_window_are_on_top_of_the_budget(complete, budget, blocks):
    tokens, exact, seen = totals(complete("--attn-transform", budget, *ON[2:]))
    assert tokens == STEPS
    first = (seen - sum(range(STEPS))) // STEPS
    windows = sum(64 + length % 16 for length in range(first, first + STEPS))
    assert exact == STEPS * 16 * (blocks + 1) + windows


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_the_server_transforms_what_it_generates_in_long_slots(cpu_build, models, cache):
    prompts = [[1 + (7 * i + length) % 100 for i in range(length)] for length in (DEPTH, 100)]
    request = {"prompt": prompts, "n_predict": 2, "temperature": 0, "ignore_eos": True, "n_probs": 1}

    def log_probabilities(budget):
        command = [cpu_build.bin / server.PROGRAM, "-m", models["plain"], "-t", "1", "-np", "2", "-c", "2048", cache]
        with server.running([*command, "--attn-transform", budget, *ON[2:]], cpu_build.env(), 600) as running:
            answers = running.complete(request)
        return [token["logprob"] for answer in answers for token in answer["completion_probabilities"]]

    differs = [abs(a - b) > 1e-3 for a, b in zip(log_probabilities("1/8"), log_probabilities("off"), strict=True)]
    assert differs == [False, True, False, False]


@pytest.fixture
def prompt_nodes(complete):
    """Runs llama-completion, and counts the ubatches' layers that the CPU transformed, for prompts and for steps."""

    def count(*flags, stand_in="", **variables):
        done = complete(*flags, stand_in=COUNT_NODES + stand_in, **variables)
        assert done.returncode == 0, process.describe_failure(done)
        return done.stderr.count("<prompt>"), done.stderr.count("<step>"), done.stderr

    return count


def test_a_row_can_transform_a_long_prompt_that_it_reads_once(cpu_build, models, prompt_nodes, monkeypatch):
    test = replace(suites.Test.parse("pp8192"), repetitions=1).within(suites.Context(0, attn_transform_prompt=True))
    real_run, seen = process.run, {}
    with monkeypatch.context() as patched:
        patched.setattr(process, "run", lambda *args, **options: seen.update(options) or real_run(*args, **options))
        ((ns,),) = Programs(arms.patched(cpu_build), 600).time_model(models["plain"], [test])
    assert ns > 0
    assert prompt_nodes(**{name: value for name, value in seen["env"].items() if name.startswith("LLAMA_ATTN")})[0] > 0


def test_the_switch_for_prompts_acts_on_them_alone_and_combines_with_that_for_steps(prompt_nodes):
    layers, steps, _ = prompt_nodes(*PROMPT_ON)
    assert (layers > 0, steps) == (True, 0)
    assert prompt_nodes(*PROMPT_ON, *ON[:2])[:2] == (layers, layers * STEPS)
    assert prompt_nodes(*ON)[:2] == (0, layers * STEPS)
    assert prompt_nodes(*ON[2:], LLAMA_ATTN_TRANSFORM_PROMPT="on")[0] == layers


@pytest.mark.parametrize(
    ("model", "options"),
    [("plain", ["--seqs", 2]), ("plain", ["--seqs", 2, "--unified"]), ("hybrid", ["--cache", "q8_0"])],
)
def test_a_transformed_prompt_moves_the_logits_only_a_little(run, models, tmp_path, model, options):
    def logits(**variables):
        size = ["--prompt", 512, "--ubatch", 512, "--prompt-logits", "--steps", 2, *options]
        done = run(DECODE_LOGITS, "--device", "CPU", "--model", models[model], *size, "--out", out, **variables)
        assert done.returncode == 0, process.describe_failure(done)
        return np.fromfile(out, np.float32)

    out = tmp_path / "logits"
    exact, found = logits(), logits(LLAMA_ATTN_TRANSFORM_PROMPT="on", LLAMA_ATTN_TRANSFORM_MIN="1")
    assert 0 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.02


def test_what_keeps_a_prompt_exact(prompt_nodes):
    assert prompt_nodes(*PROMPT_ON[:2])[0] == 0
    assert prompt_nodes(*PROMPT_ON, "-ub", "128")[0] == 0
    assert prompt_nodes(*PROMPT_ON, GGML_CUDA_ATTN_TRANSFORM_LEGACY="1")[0] == 0
    layers, _, log = prompt_nodes(*PROMPT_ON, stand_in=NO_OP)
    assert (layers, log.count("attn_transform_prompt: declined")) == (0, 1)


def test_a_bad_switch_for_prompts_is_explained(complete, bench):
    for done in (complete(PROMPT_ON[0], "1/8"), bench(PROMPT_ON[0], "1/8")):
        assert (done.returncode, "must be on or off" in done.stderr) == (1, True)


def test_a_flag_overrides_the_variable(complete):
    variables = {"LLAMA_ATTN_TRANSFORM": "1/8", "LLAMA_ATTN_TRANSFORM_MIN": "256"}
    assert totals(complete(**variables))[0] == STEPS
    assert totals(complete("--attn-transform", "off", **variables)) is None


@pytest.mark.parametrize("obstacle", ["flash attention is off", "has no ATTN_TRANSFORM", "shorter than the minimum"])
def test_it_declines_in_one_line(complete, obstacle):
    flags = {"flash attention is off": ["-fa", "off"], "shorter than the minimum": [*ON[2:3], "2048"]}.get(obstacle)
    done = complete(*ON, "--fit", "off", *(flags or []), stand_in="" if flags else NO_OP)
    assert totals(done) is None
    [line] = [line for line in done.stderr.splitlines() if "attn_transform:" in line]
    assert "declined" in line
    assert obstacle in line


@pytest.mark.parametrize("budget", ["8", "1/0", "-1/8", "9/8", "nan", "1/8x", "12%", "on", ""])
def test_a_bad_budget_is_explained(complete, budget):
    done = complete("--attn-transform", budget)
    assert done.returncode == 1
    assert "the budget must be a share" in done.stderr


def test_a_bad_variable_is_explained(bench):
    done = bench("-v", LLAMA_ATTN_TRANSFORM="1/8", LLAMA_ATTN_TRANSFORM_MIN="8k")
    assert done.returncode == 1
    assert "LLAMA_ATTN_TRANSFORM_MIN=8k: the minimum length must be" in done.stderr
