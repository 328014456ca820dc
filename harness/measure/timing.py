"""How the op workers time a graph, and how they talk to the harness."""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from harness.measure.graphs import OpCase
from harness.records import structure

# Ten times an H100's L2, so that a copy's data is long gone when its turn comes again.
_COLD_BYTES = 512 << 20
_WARM_UP_RUNS = 3
_BATCHES = 3
_BATCH_NS = 10e6

Mode = Literal["build", "trace", "time"]


@dataclass(frozen=True)
class Request:
    """What a worker reads from stdin. It builds each case's graph, runs it once for a trace, or times it."""

    libraries: str
    device: str
    cases: list[OpCase]
    mode: Mode


@dataclass(frozen=True)
class Timing:
    """Nanoseconds for one copy in each batch, and the bytes that a copy must read and write."""

    name: str
    ns: list[float]
    bytes: int


def read_request() -> Request:
    return structure(Request, json.load(sys.stdin))


def reply(timing: Timing) -> None:
    print(json.dumps(asdict(timing)), flush=True)


def count_copies(case: OpCase, nbytes: int) -> int:
    return min(case.max_copies, max(2, math.ceil(_COLD_BYTES / nbytes)))


def time_replays(replay: Callable[[int], None], copies: int) -> list[float]:
    """`replay(n)` queues the graph n times and waits once, so the host's work hides behind the device's."""

    def elapsed(times: int) -> int:
        start = time.perf_counter_ns()
        replay(times)
        return time.perf_counter_ns() - start

    replay(_WARM_UP_RUNS)
    times = math.ceil(_BATCH_NS / elapsed(1))
    return [elapsed(times) / times / copies for _ in range(_BATCHES)]
