"""The requests that time a llama-server.

A request holds a prompt of 8 tokens for each slot, and sets ignore_eos, which is a logit bias. The prompt cache and
context checkpoints are off.
"""

import time
from pathlib import Path

from harness.build.builds import Build
from harness.errors import CheckFailed
from harness.execute.arms import offload_device
from harness.execute.server import PROGRAM, Server
from harness.measure.suites import Serving

_PROMPT_TOKENS = 8
_CONTEXT_STEP = 256


def command(build: Build, model: Path, slots: int, tokens: int, serving: Serving) -> list[str | Path]:
    context = _CONTEXT_STEP * (1 + (_PROMPT_TOKENS + tokens) // _CONTEXT_STEP)
    return [
        build.bin / PROGRAM,
        *("-m", model, "-dev", offload_device(build), "-ngl", "all", "-fit", "off", "-fa", "on"),
        *("-np", str(slots), "-c", str(slots * context), "--cache-ram", "0", "--ctx-checkpoints", "0"),
        *(["-bs"] if serving.backend_sampling else []),
    ]


def generate(server: Server, slots: int, serving: Serving, tokens: int) -> float:
    """Nanoseconds a token, over all slots. One request holds all prompts, so that the slots start together."""
    prompts = [[1 + slot + place for place in range(_PROMPT_TOKENS)] for slot in range(slots)]
    fixed = {"prompt": prompts, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
    request = {"seed": 1, **dict(serving.request), **fixed, "response_fields": ["tokens_predicted"]}
    start = time.perf_counter_ns()
    answers = server.complete(request)
    elapsed = time.perf_counter_ns() - start
    if (counts := [answer.get("tokens_predicted") for answer in answers]) != [tokens] * slots:
        raise CheckFailed(f"{PROGRAM} generated {counts} tokens in its slots, not {tokens} in each of {slots}")
    return elapsed / (tokens * slots)
