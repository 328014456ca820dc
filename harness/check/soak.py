"""llama-server answers many requests of all kinds, of which some are cancelled midway, and its memory does not grow."""

import json
import random
import resource
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.check import serving
from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.execute import server
from harness.execute.arms import Arm, offload_device
from harness.models import synth

_CLIENTS = 12
_CANCELLED = 0.1
# Buffers and the heap reach their size in the first part. After it, a leak of 512 bytes a request fails 20,000.
_PARTS = 4
_GROWTH_BYTES = 7 << 20


@dataclass(frozen=True)
class Soak:
    model: str
    requests: int


def add(pool: Pool, soak: Soak, kinds: Sequence[serving.Request], arm: Arm) -> None:
    if (arm.build.bin / server.PROGRAM).is_file():
        pool.drain()  # Beside another process each step would cost a time slice.
        pool.check(f"soak {soak.model}", arm.name, partial(run, soak, kinds, arm))


def run(soak: Soak, kinds: Sequence[serving.Request], arm: Arm) -> Outcome:
    command: list[str | Path] = [arm.build.bin / server.PROGRAM, "-m", synth.ensure(soak.model)]
    command += ["-dev", offload_device(arm.build), "-np", "8", "-kvu", "-c", "2048", "-t", "1", "--cache-ram", "0"]
    problems, sizes = [], []
    with (
        server.running(command, arm.env(**FEW_THREADS, **serving.ON_ANY_DEVICE), TIMEOUT_SECONDS) as running,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        for part in range(_PARTS):
            seeds = range(part, soak.requests, _PARTS)
            problems += [found for found in clients.map(partial(_ask, running, kinds), seeds) if found]
            sizes.append(int(Path(f"/proc/{running.pid}/statm").read_text().split()[1]) * resource.getpagesize())
    summary = f"resident MiB after each quarter: {', '.join(f'{size / 2**20:.1f}' for size in sizes)}"
    if sizes[-1] - sizes[0] > _GROWTH_BYTES:
        problems.append(f"the server's memory grew; {summary}")
    return Outcome(soak.requests, problems, summary, {"growth_bytes": sizes[-1] - sizes[0]})


def _ask(running: server.Server, kinds: Sequence[serving.Request], seed: int) -> str | None:
    """Returns what was wrong with the answer."""
    rng = random.Random(seed)
    kind, tokens = rng.choice(kinds), rng.randint(1, 4)
    request = {"prompt": [rng.randrange(300, 500) for _ in range(rng.randint(1, 6))], "seed": seed, **kind}
    if rng.random() < _CANCELLED:
        with closing(running.stream(request | {"n_predict": 24})) as pieces:
            return "a stream began with an error" if b'"error"' in next(pieces) else None
    counts = [answer["tokens_predicted"] for answer in running.complete(request | {"n_predict": tokens})]
    return None if all(1 <= count <= tokens for count in counts) else f"{json.dumps(request)} gave {counts} tokens"
