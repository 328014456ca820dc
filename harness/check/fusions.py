"""Graphs in which a fused launch could forget another reader or writer: random ones, and those known to have.

Each pattern gives 32 graphs. All but the first get up to three disturbances: another reader on the device, through a
view or on the CPU; a node marked as an output; a write in place. Every second is built again in the same memory after
its replay, as llama.cpp does it, with one more reader or output. Every fourth has an evaluation callback that stops at
each product and reads its input.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import get_args

import numpy as np
from numpy.random import Generator

from harness.check import patterns, twin
from harness.check.trial import Array, Cases, Trial
from harness.check.twin import Action, Builder, Event, Pattern, Script
from harness.execute.ggml import Backend
from harness.models import writer

GRAPHS_A_PATTERN = 32
SMALL_GRAPHS_A_PATTERN = 8

_WIDTH, _ROWS = 512, 64
_CELLS = 1024
_CHANGES: tuple[Action, ...] = ("read-on-cpu", "read-on-cpu", "read", "output")


def random_graphs(*, small: bool) -> Cases:
    """The first graph of each pattern is left alone, and every fourth has a callback."""
    count = SMALL_GRAPHS_A_PATTERN if small else GRAPHS_A_PATTERN
    for (name, pattern), index in itertools.product(patterns.PATTERNS.items(), range(count)):
        yield f"{name} graph={index}", partial(_random, pattern, index)


def _random(pattern: Pattern, index: int, backend: Backend, rng: Generator) -> float:
    seed = int(rng.integers(1 << 32))
    stages = twin.count_stages(backend, pattern, seed)
    # No stage has two events: the scheduler copies a tensor to the CPU once, whatever writes to it later.
    targets = rng.permutation(stages).tolist()
    events = []
    for target in targets[1 : 1 + rng.integers(1, 4)] if index else ():
        # Mostly within the next few nodes, where a fusion that takes the stage is still open.
        after = min(stages - 1, target + rng.geometric(0.3) - 1)
        events.append(Event(get_args(Action)[rng.integers(len(get_args(Action)))], target, after))
    changes = index % 2 == 1
    if changes:
        events.append(Event(_CHANGES[rng.integers(len(_CHANGES))], targets[0], None))
    return twin.compare(backend, pattern, Script(events, watch=index % 4 == 2, changes=changes), seed)


def hazards(*, attention: bool) -> Cases:
    """Each once gave a wrong answer. `attention` adds those that upstream's attention kernels fail."""
    for type_name, columns in itertools.product(("Q4_0", "Q2_0", "Q4_K"), (1, 2, 8)):
        shape = f"type={type_name} columns={columns}"
        for through in (False, True):
            yield f"write between products {through=} {shape}", _fixed(_write_between, through, type_name, columns)
        yield f"reader on the CPU after a capture {shape}", _fixed(_late_reader, type_name, columns, changes=True)
    for type_name, columns in itertools.product(("Q2_0", "Q4_K"), range(1, 9)):
        yield f"callback type={type_name} columns={columns}", _fixed(_late_reader, type_name, columns, watch=True)
    for seqs in (1, 3, 9):
        yield f"state read from the step {seqs=}", _fixed(_state_reader, seqs)
    for cache, (head, group) in itertools.product(("f16", "q8_0"), ((128, 4), (128, 1), (64, 7), (256, 2))):
        if attention:
            for values in ("masked-nan", "extreme"):
                yield (
                    f"attention {values=!s} {cache=!s} {head=} {group=}",
                    _fixed(_attention, values, cache, head, group),
                )


def _fixed(pattern: Callable[..., None], *args: object, watch: bool = False, changes: bool = False) -> Trial:
    script = Script(watch=watch, changes=changes)
    return lambda backend, rng: twin.compare(backend, partial(pattern, *args), script, int(rng.integers(1 << 32)))


def _write_between(through: bool, type_name: str, columns: int, b: Builder, rng: Generator) -> None:
    """The second product reads the norm, or reads it `through` the node that wrote to it."""
    t = b.op("rms_norm", b.input([_WIDTH, columns]), 1e-6)
    b.do("output", b.product(type_name, _ROWS, t))
    written = b.op("scale_inplace", t, -2.0)
    b.do("output", b.product(type_name, _ROWS, written if through else t))


def _late_reader(type_name: str, columns: int, b: Builder, rng: Generator) -> None:
    t = b.op("mul", b.op("rms_norm", b.input([_WIDTH, columns]), 1e-6), b.weight(rng.uniform(0.5, 1.5, _WIDTH)))
    b.do("output", b.product(type_name, _ROWS, t))
    if b.changed:
        b.do("read-on-cpu", t)


def _state_reader(seqs: int, b: Builder, rng: Generator) -> None:
    for view in patterns.delta_net_step(b, rng, b.input([_WIDTH, seqs])):
        b.do("output", b.op("cont", view))


def _attention(values: str, cache_type: str, head: int, group: int, b: Builder, rng: Generator) -> None:
    """One query and the product after it. Masked rows hold NaN, or V has a block near 6000 and a block of zeros."""
    width = 4 * head if group == 7 else 2 * head
    masked = (rng.random(_CELLS) < 0.5) | (np.arange(_CELLS) >= _CELLS - 300)

    def fill(is_v: bool, rng: Generator) -> Array:
        rows = rng.standard_normal((_CELLS, width))
        if values == "extreme" and is_v:
            rows[:, :32], rows[:, 32:64] = 6000 + 200 * rows[:, :32], 0
        data = writer.encode(rows, cache_type.upper()).view(np.uint8)
        if values == "masked-nan":
            data[masked] = 0xFF
        return data

    q = b.input([head, width // head * group], lambda rng: 3 * rng.standard_normal((width // head * group, head)))
    caches = [b.input([width, _CELLS], partial(fill, is_v), cache_type) for is_v in (False, True)]
    result = patterns.attend(b, q, caches, lambda rng: np.where(masked, -np.inf, 0)[None])
    b.do("output", b.product("Q4_0", _ROWS, result))
