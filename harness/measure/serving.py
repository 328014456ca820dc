"""The requests that time a llama-server.

Each sequence has a prompt of 8 tokens, and sets ignore_eos, which is a logit bias. No request reuses a prompt.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness.build.builds import Build
from harness.errors import CheckFailed
from harness.execute.arms import offload_device
from harness.execute.server import PROGRAM, Server
from harness.measure.suites import Serving, Test

Request = dict[str, object]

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
    request: Request = {"seed": 1, "ignore_eos": True, **dict(serving.request), "cache_prompt": False}
    # Several turns differ in length, so that the clients soon come and go at different times.
    rng = random.Random(0)
    lengths = [tokens if serving.turns == 1 else rng.randint(1, tokens) for _ in range(sequences * serving.turns)]
    if serving.flags is None:
        counts, measured = _together(server, request | {"n_predict": tokens}, prompts)
    else:
        counts, measured = _streamed(server, request, prompts, lengths)
    if counts != lengths:
        raise CheckFailed(f"{PROGRAM} generated {counts} tokens, not {lengths}")
    return replace(measured, ns=measured.ns / sum(lengths))


def latencies(rounds: list[Round]) -> tuple[float | None, float | None]:
    """The median time to a first token, and the 99th percentile between two."""
    firsts, gaps = [ns for r in rounds for ns in r.first_tokens], [ns for r in rounds for ns in r.gaps]
    return (float(np.median(firsts)), float(np.percentile(gaps, 99))) if gaps else (None, None)


def _together(server: Server, request: Request, prompts: list[list[int]]) -> tuple[list[object], Round]:
    """One request holds all prompts, so that the slots start together."""
    start = time.perf_counter_ns()
    answers = server.complete(request | {"prompt": prompts, "response_fields": ["tokens_predicted"]})
    return [answer.get("tokens_predicted") for answer in answers], Round(time.perf_counter_ns() - start)


def _streamed(
    server: Server, request: Request, prompts: list[list[int]], lengths: list[int]
) -> tuple[list[object], Round]:
    """Each prompt is a client's, which takes the next length when it has had its answer."""

    def turn(index: int) -> tuple[int, list[tuple[int, bytes]]]:
        fields = {"prompt": prompts[index % len(prompts)], "n_predict": lengths[index]}
        return time.perf_counter_ns(), [(time.perf_counter_ns(), piece) for piece in server.stream(request | fields)]

    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter_ns()
        streams = list(clients.map(turn, range(len(lengths))))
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
