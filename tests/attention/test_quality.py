import math
from dataclasses import replace

import numpy as np
import pytest

from harness import paths
from harness.attention import config, quality, quality_result, reference, result, retrieval
from harness.attention.inputs import Capture
from harness.attention.model import REWIND, Decoded, Model, Text
from harness.attention.quality_result import ModelResult, Proof, RetrievalRun, TextRun
from harness.build import builds
from harness.errors import CheckFailed, UserError
from harness.execute.conditions import Conditions
from harness.models import synth

PROSE = (paths.PACKAGE.parent / "LICENSE").read_text() * 3


@pytest.fixture
def model(cpu_build):
    builds.add_text_decoder(cpu_build)
    return Model(cpu_build, synth.ensure("tiny-qwen3"), threads=1)


@pytest.fixture
def text(tmp_path):
    """As Windows saves it."""
    path = tmp_path / "a café.txt"
    path.write_text(PROSE, encoding="utf-8-sig", newline="\r\n")
    return path


def test_quality_runs_each_budget_through_real_decode_steps(model, text, harness, tmp_path):
    size = ["--tokens", 1024, "--steps", 8, "--threads", 1]
    ran = harness("quality", model.path, "--cpu", "--text", text, *size, "-o", "q.json")
    assert "random weights" in ran.stdout, ran.stderr
    (saved,) = quality_result.load(tmp_path / "q.json").models
    exact, whole, eighth, quarter = saved.texts
    assert exact.kl == 0 <= whole.kl < quarter.kl < eighth.kl
    assert 1 / 8 < eighth.proof.exact_share_of_rows < quarter.proof.exact_share_of_rows < 1 / 2
    assert eighth.proof.transformed_nodes == exact.proof.exact_nodes >= 8
    assert [run.found for run in saved.retrieval] == [[]] * 4
    assert ran.returncode == (eighth.kl - whole.kl > 0.02 or quarter.kl - whole.kl > 0.008)


@pytest.mark.parametrize(
    ("kl", "finished", "failure"),
    [(0.019, True, None), (0.021, True, "at 1/8: a KL divergence of 0.0210 is above 0.02"), (0, False, "not finished")],
)
def test_what_fails_a_result(harness, tmp_path, kl, finished, failure):
    proof = Proof(2, 0, 4, 2, 0.2)
    texts = [TextRun(name, "1/8", proof, 9.0, 1.0, [0.0, share * kl]) for name, share in (("a", 1), ("b", 3))]
    models = [ModelResult("m", "", ["F16"], False, texts, [RetrievalRun("1/8", proof, ["x"], {"x": 0.9, "y": 0.1})])]
    head = (quality_result.KIND, quality_result.FORMAT, "", Conditions(None, None, {}, None, {}), config.quality(), {})
    quality_result.Result(*head, finished, models).save(tmp_path / "q.json")
    shown = harness("report", "q.json")
    assert "1 of 2" in shown.stdout
    assert shown.returncode == (1 if failure else 0)
    assert (failure or "") in shown.stderr


def test_the_whole_budget_is_exact_so_the_divergence_is_the_transform_s(model):
    tokens = model.first_tokens(Text("prose", PROSE), 260)
    exact, whole, eighth = (model.decode(tokens[:256], tokens[256:], budget) for budget in (None, "1", "1/8"))
    assert quality.prove(whole, 4, "1").exact_share_of_rows == 1
    floor, loss = (sum(quality.compare(exact.logits, run.logits, [0] * 4)[2]) for run in (whole, eighth))
    assert floor < loss / 10


def test_a_quantized_cache_has_its_own_prompts_and_is_named_in_the_report(model, text, harness, tmp_path):
    run = ["quality", model.path, "--cpu", "--text", text, "--tokens", 1024, "--steps", 2, "--threads", 1]
    perplexities = []
    for cache in ("f16", "q8_0"):
        ran = harness(*run, "--cache", cache, "-o", f"{cache}.json")
        assert f"The KV cache is {cache}." in ran.stdout, ran.stderr
        perplexities.append(quality_result.load(tmp_path / f"{cache}.json").models[0].texts[0].perplexity)
    assert perplexities[0] != perplexities[1] == pytest.approx(perplexities[0], rel=0.1)

    refused = harness(*run, "--cache", "q9")
    assert (refused.returncode, refused.stderr.count("\n"), "Choose from: f16, q8_0" in refused.stderr) == (2, 1, True)


def test_a_transformed_prompt_is_read_for_itself_and_proved(model, text, harness, tmp_path):
    size = ["--tokens", 1024, "--steps", 4, "--threads", 1, "--budget", "1/4"]
    ran = harness("quality", model.path, "--cpu", "--text", text, *size, "--prompt", "-o", "q.json")
    exact, *_, prompt = quality_result.load(tmp_path / "q.json").models[0].texts
    assert prompt.budget == config.PROMPT, ran.stderr
    assert 0 < prompt.kl < 0.002
    assert (prompt.proof.prompt_transformed_nodes, prompt.proof.prompt_exact_nodes) == (
        exact.proof.prompt_exact_nodes,
        0,
    )


def test_other_kernels_do_not_share_a_saved_prompt(model):
    other = replace(model, build=replace(model.build, info=model.build.info | {"series": "another"}))
    assert other.state_path([1], "f16", {}) != model.state_path([1], "f16", {})


@pytest.mark.parametrize(
    ("budget", "prompt_ops"),
    [
        ("prompt", {"FLASH_ATTN_EXT": 2}),
        ("prompt", {"ATTN_TRANSFORM": 2, "FLASH_ATTN_EXT": 4}),
        ("exact", {"ATTN_TRANSFORM": 2}),
    ],
)
def test_a_prompt_that_took_the_other_path_fails(budget, prompt_ops):
    counts = {"n_tokens": 0, "n_rows": 0, "n_rows_exact": 0}
    with pytest.raises(CheckFailed, match=r"the prompt .* did not take its path"):
        quality.prove(Decoded(np.zeros((4, 2)), {"FLASH_ATTN_EXT": 8}, counts, prompt_ops), 4, budget)


def test_a_saved_prompt_and_a_rewind_give_the_logits_of_plain_decoding(model):
    tokens = model.first_tokens(Text("prose", PROSE), 40)
    plain = model.decode(tokens[:30], tokens[30:], None).logits
    rewound = model.decode(tokens[:35], [*tokens[:3], REWIND, *tokens[35:]], None).logits
    assert np.abs(rewound[3:] - plain[5:]).max() < 0.2 * np.abs(plain[4:-1] - plain[5:]).max()


def test_captured_heads_are_the_model_s_and_feed_the_evaluation(model, text, harness, tmp_path):
    assert harness("capture", model.path, "c.npz", "--cpu", "--text", text, "--tokens", 64).returncode == 0
    capture = Capture.load(tmp_path / "c.npz")
    assert capture.spans.tolist() == [[[0, i] for i in range(64)]] * len(capture.heads)
    # Attention is causal, so a shorter prompt has the same first rows.
    shorter = model.capture(Text("prose", PROSE), 32, "").heads
    assert np.abs(capture.heads[:, :, :32] - shorter).mean() < 0.02 * np.abs(shorter).mean()

    ran = harness("eval", "--cpu", "--inputs", "c.npz", "--shape", f"64,{shorter.shape[-1]}", "-o", "r.json")
    assert ran.returncode == 0, ran.stderr
    assert f"{model.path.name}, random weights, on {text.name}" in ran.stdout
    q, k, v = capture.heads[0]
    exact, pooled = reference.exact(q[None], k, v), reference.pool(q[None], k, v)
    row = next(r for r in result.load(tmp_path / "r.json").rows if (r.setting, r.problem.type) == ("pool", "f32"))
    assert row.trials[0].error == pytest.approx(np.linalg.norm(pooled - exact) / np.linalg.norm(exact), rel=1e-3)


def test_a_short_text_is_refused_before_any_run(model, text, harness, tmp_path):
    refused = harness("quality", model.path, "--cpu", "--text", text)
    assert refused.returncode == 2
    assert "8193 are needed" in refused.stderr
    assert not (tmp_path / "results").exists()


def test_retrieval_credits_a_key_only_for_its_whole_number(model):
    keys = config.quality().retrieval
    haystack = retrieval.haystack(model, Text("prose", PROSE), keys, 1024)
    assert len(haystack.prefix) == 1024

    # A perfect reader: after each step, it gives the token that follows the question so far in the prefix.
    prefix, logits, asked = "".join(map(chr, haystack.prefix)), [], ""
    for token in haystack.steps:
        asked = "" if token == REWIND else asked + chr(token)
        if asked:
            logits.append(np.arange(4096) == ord(prefix[prefix.index(asked) + len(asked)]))
    logits = np.array(logits)
    assert haystack.found(logits) == keys.keys
    logits[-1] = ~logits[-1]
    assert haystack.found(logits) == keys.keys[:-1]
    assert list(haystack.probabilities(100 * logits).values()) == pytest.approx([1] * (len(keys.keys) - 1) + [0])


def test_the_divergence_is_from_exact_attention():
    exact, other = np.log([[0.6, 0.4], [0.2, 0.8]]), np.log([[0.1, 0.9], [0.2, 0.8]]) + 7
    kl = 0.6 * math.log(6) + 0.4 * math.log(4 / 9)
    perplexity, same_top, divergences = quality.compare(exact, other, [0, 1])
    assert [perplexity, same_top, *divergences] == pytest.approx([0.08**-0.5, 0.5, kl, 0])


@pytest.mark.parametrize(
    ("budget", "ops", "transformed_steps"),
    [
        ("1/8", {"FLASH_ATTN_EXT": 8}, 0),
        ("1/8", {"ATTN_TRANSFORM": 4, "FLASH_ATTN_EXT": 4}, 4),
        ("1/8", {"ATTN_TRANSFORM": 8}, 3),
        ("exact", {"ATTN_TRANSFORM": 8}, 4),
    ],
)
def test_a_run_that_took_the_other_path_fails(budget, ops, transformed_steps):
    decoded = Decoded(np.zeros((4, 2)), ops, {"n_tokens": transformed_steps, "n_rows": 0, "n_rows_exact": 0})
    with pytest.raises(CheckFailed, match="did not take its path"):
        quality.prove(decoded, 4, budget)


def test_rounding_is_allowed_for_and_the_smallest_budget_that_passes_is_named(harness, tmp_path):
    proof, divergences = Proof(2, 0, 4, 2, 0.2), {"1/1": 0.005, "1/4": 0.012, "512": 0.024, "1/32": 0.026}
    texts = [TextRun("a", budget, proof, 9.0, 1.0, [kl]) for budget, kl in divergences.items()]
    model = ModelResult("m", "", ["Q4_K"], False, texts, [RetrievalRun(name, proof, [], {}) for name in divergences])
    chosen = replace(config.quality(), max_kl=config.quality().targets(["1/4", "512", "1/32"]))
    assert chosen.max_kl == {"1/4": 0.008, "512": 0.02, "1/32": 0.02}
    head = (quality_result.KIND, quality_result.FORMAT, "", Conditions(None, None, {}, None, {}), chosen, {})
    quality_result.Result(*head, True, [model]).save(tmp_path / "q.json")
    shown = harness("report", "q.json")
    assert "the smallest budget that passes is 512" in shown.stdout
    assert [line.split(":")[1] for line in shown.stdout.splitlines() if "FAILED" in line] == [" m at 1/32"]


@pytest.mark.parametrize("budget", ["0", "3/2", "1/0", "nan", "1e999999999", "8"])
def test_what_is_no_budget_is_refused(budget):
    with pytest.raises(UserError, match="is no budget"):
        config.quality().targets([budget])


def test_only_the_start_of_a_long_text_is_tokenized_and_a_model_is_no_text(model, tmp_path, monkeypatch):
    wanted, lengths, tokenize = model.first_tokens(Text("prose", PROSE), 100), [], Model.tokenize
    monkeypatch.setattr(
        Model, "tokenize", lambda self, pieces: lengths.append(len(pieces[0])) or tokenize(self, pieces)
    )
    assert model.first_tokens(Text("long", PROSE * 1000), 100) == wanted
    assert max(lengths) < 10_000
    with (tmp_path / "model.gguf").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(UserError, match="limit of 256 MiB"):
        Text.read(tmp_path / "model.gguf")
