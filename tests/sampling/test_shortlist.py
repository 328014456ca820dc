"""The real llama-server with shortlists. `harness check` holds each kind of request to the host's answer."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness.check import plan, serving, soak
from harness.execute import arms, server
from harness.models import shapes, synth

FIXED = {"n_predict": 8, "return_tokens": True, "cache_prompt": False}


def running(build, model, *flags, **variables):
    command = [build.bin / server.PROGRAM, "-m", model, "-np", "8", "-c", "2048", "-t", "1", "--cache-ram", "0", *flags]
    return server.running(command, arms.patched(build).env(**serving.ON_ANY_DEVICE, **variables), 600)


def test_requests_of_all_kinds_that_share_batches_get_what_they_get_alone_on_the_host(cpu_build, tmp_path):
    """In F32, so that the size of a batch does not move the logits."""
    model, exact = tmp_path / "f32.gguf", ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    synth.write_model(replace(shapes.get("tiny-llama"), type="F32"), model)
    kinds = 2 * plan.load().requests
    random.Random(0).shuffle(kinds)
    requests = [
        {"prompt": [300 + seed] * (1 + seed % 5), "seed": seed} | FIXED | kind for seed, kind in enumerate(kinds)
    ]

    with running(cpu_build, model, *exact) as shared, ThreadPoolExecutor(8) as clients:
        together = list(clients.map(shared.complete, requests))
    with running(cpu_build, model, *exact, GGML_CUDA_SAMPLING_LEGACY="1") as pin:
        alone = list(map(pin.complete, requests))
    for request, ours, theirs in zip(requests, together, alone, strict=True):
        assert [found for pair in zip(ours, theirs, strict=True) for found in serving.differences(*pair)] == [], request


@pytest.mark.parametrize(
    ("fields", "fetches"),
    [
        ({}, False),
        ({"ignore_eos": True, "repeat_penalty": 1.2, "typical_p": 0.9, "min_keep": 3, "dynatemp_range": 0.5}, False),
        ({"n_probs": 5}, False),
        ({"n_probs": 200}, True),
        ({"grammar": "root ::= .+"}, False),
        ({"grammar": "root ::= [0-9]+"}, True),
        ({"logit_bias": [[600, 1.0]]}, True),
        ({"backend_sampling": False}, True),
    ],
)
def test_only_a_request_that_needs_whole_rows_fetches_them(cpu_build, tmp_path, fields, fetches):
    with running(cpu_build, synth.ensure("tiny-llama"), "-v", "--log-file", tmp_path / "log") as shown:
        (answer,) = shown.complete({"prompt": [300], "seed": 1, "top_k": 20} | FIXED | fields)
    assert len(answer["tokens"]) == 8
    assert (b"fetched a whole row" in (tmp_path / "log").read_bytes()) == fetches


def test_mixed_and_cancelled_requests_all_succeed(cpu_build):
    checks = plan.load()
    outcome = soak.run(replace(checks.soak, requests=400), checks.requests, arms.patched(cpu_build))
    assert (outcome.cases, outcome.problems) == (400, [])


def test_the_comparison_finds_other_tokens_and_other_probabilities():
    def answer(token, chance):
        return {
            "tokens": [token],
            "completion_probabilities": [{"id": 1, "prob": 0.5, "top_probs": [{"id": 2, "prob": chance}]}],
        }

    found = [
        len(list(serving.differences(answer(1, 0.1), other)))
        for other in (answer(1, 0.1), answer(2, 0.1), answer(1, 0.11))
    ]
    assert found == [0, 1, 1]
