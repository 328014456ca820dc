"""The requests that time a llama-server.

Each sequence has a prompt of 8 tokens, and sets ignore_eos, which is a logit bias. No request reuses a prompt.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness.build.builds import Build
from harness.errors import CheckFailed
from harness.execute.arms import offload_device
from harness.execute.server import PROGRAM, Server
from harness.measure.suites import Serving, Test

_PROMPT_TOKENS = 8
_CONTEXT_STEP = 256
_EVENT = b"data: "


@dataclass(frozen=True)
class Round:
    """Nanoseconds a token over all sequences, and for clients that stream, to each first token and between two."""

    ns: float
    first_tokens: list[int] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)


def command(build: Build, model: Path, test: Test) -> list[str | Path]:
    assert test.serving and test.sequences
    words: list[str | Path] = [build.bin / PROGRAM, "-m", model, "-dev", offload_device(build)]
    if test.serving.flags is not None:
        return [*words, *test.serving.flags.split()]
    context = _CONTEXT_STEP * (1 + (_PROMPT_TOKENS + test.length) // _CONTEXT_STEP)
    return [
        *(*words, "-ngl", "all", "-fit", "off", "-fa", "on"),
        *(
            "-np",
            str(test.sequences),
            "-c",
            str(test.sequences * context),
            "--cache-ram",
            "0",
            "--ctx-checkpoints",
            "0",
        ),
        *(["-bs"] if test.serving.backend_sampling else []),
    ]


def generate(server: Server, sequences: int, serving: Serving, tokens: int) -> Round:
    prompts = [[1 + sequence + place for place in range(_PROMPT_TOKENS)] for sequence in range(sequences)]
    request = {"seed": 1, **dict(serving.request), "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
    counts, measured = (_together if serving.flags is None else _streamed)(server, request, prompts)
    if counts != [tokens] * sequences:
        raise CheckFailed(f"{PROGRAM} generated {counts} tokens in its slots, not {tokens} in each of {sequences}")
    return Round(measured.ns / (tokens * sequences), measured.first_tokens, measured.gaps)


def latencies(rounds: list[Round]) -> tuple[float | None, float | None]:
    """The median time to a first token, and the 99th percentile between two."""
    firsts, gaps = [ns for r in rounds for ns in r.first_tokens], [ns for r in rounds for ns in r.gaps]
    return (float(np.median(firsts)), float(np.percentile(gaps, 99))) if gaps else (None, None)


def _together(server: Server, request: dict[str, object], prompts: list[list[int]]) -> tuple[list[object], Round]:
    """One request holds all prompts, so that the slots start together."""
    start = time.perf_counter_ns()
    answers = server.complete(request | {"prompt": prompts, "response_fields": ["tokens_predicted"]})
    return [answer.get("tokens_predicted") for answer in answers], Round(time.perf_counter_ns() - start)


def _streamed(server: Server, request: dict[str, object], prompts: list[list[int]]) -> tuple[list[object], Round]:
    def client(prompt: list[int]) -> tuple[int, list[tuple[int, bytes]]]:
        sent = time.perf_counter_ns()
        return sent, [(time.perf_counter_ns(), piece) for piece in server.stream(request | {"prompt": prompt})]

    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter_ns()
        streams = list(clients.map(client, prompts))
        measured = Round(time.perf_counter_ns() - start)

    counts: list[object] = []
    for sent, pieces in streams:
        last = b"".join(piece for _, piece in pieces).rpartition(b"\n" + _EVENT)[2]
        counts.append(json.loads(last).get("tokens_predicted"))
        # The last event only says that the answer has ended.
        arrivals = [at for at, piece in pieces for line in piece.splitlines() if line.startswith(_EVENT)][:-1]
        measured.first_tokens.extend(at - sent for at in arrivals[:1])
        measured.gaps.extend(later - earlier for earlier, later in pairwise(arrivals))
    return counts, measured
