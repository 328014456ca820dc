"""Activations at the ends of F32's range, on every route by which they come to be quantized.

Upstream's kernels fail some of these, so only the patched arm runs them.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from harness.check.formats import FORMATS, matrix
from harness.check.mirror import Q8_BLOCK, Mirror, Node, mirrored
from harness.check.trial import RUNS, Array, Cases, Trial
from harness.models import hadamard

Fill = Callable[[Array, Generator], None]
"""Changes normal values, given as [run, column, row length]."""

_WIDTH = 1024
_ROWS = 40
_FWHT_BLOCK = 128


def _in_one_block(change: Callable[[Array], Array], size: int = Q8_BLOCK) -> Fill:
    def fill(values: Array, rng: Generator) -> None:
        for blocks in values.reshape(-1, _WIDTH // size, size):
            index = rng.integers(len(blocks))
            blocks[index] = change(blocks[index])

    return fill


def _fading(values: Array, rng: Generator) -> None:
    """Half of the blocks step down from where a step's reciprocal is finite to where the values are subnormal."""
    blocks = values.reshape(-1, _WIDTH // Q8_BLOCK, Q8_BLOCK)[:, ::2]
    blocks *= np.logspace(-33, -44, blocks.shape[1])[:, None]


def _outliers(values: Array, rng: Generator) -> None:
    """A few channels are a hundred times the rest in every token, and one value is some thousands."""
    values[..., rng.choice(_WIDTH, 4)] *= 100
    values[:, 0, rng.integers(_WIDTH)] = -4000


FILLS: dict[str, Fill] = {
    "zero-block": _in_one_block(np.zeros_like),
    "zero": _in_one_block(np.zeros_like, _WIDTH),
    "outliers": _outliers,
}
# Upstream keeps a block's step and sum in F16, and so fails these.
STRICT_FILLS: dict[str, Fill] = {
    "tiny-block": _in_one_block(lambda block: block * 2e-37),
    "tiny-transform": _in_one_block(lambda block: block * 2e-37, _FWHT_BLOCK),
    "fading": _fading,
    "small": _in_one_block(lambda row: row * 1e-12, _WIDTH),
    "block-near-6000": _in_one_block(lambda block: 6000 + 200 * block),
    "huge-block": _in_one_block(lambda block: block * 1e8),
}
ROUTES = ("plain", "norm", "siblings", "swiglu", "fwht", "post-norm")
# Gates at which SiLU is near the least normal F32, and at which its exponential overflows.
CLOSED_GATES = (-86, -100)


def cases(*, strict: bool, small: bool) -> Cases:
    """Each fill on each route with one column and with more, as the formats take turns; then the known failures."""
    fills = FILLS | STRICT_FILLS if strict else FILLS
    types, wide = itertools.cycle(FORMATS), itertools.cycle(range(2, 9))
    for _, route, fill in itertools.product(range(1 if small else 3), ROUTES, fills):
        for columns in (1, next(wide)):
            yield _case(route, fill, next(types), columns, strict)
    for type_name, columns in itertools.product(FORMATS, (1, 8)):
        for gate in CLOSED_GATES if strict else CLOSED_GATES[1:]:
            name = f"closed gate={gate} type={type_name} columns={columns}"
            yield name, mirrored(_closed, gate, type_name, columns, strict=strict)
        for fill in ("tiny-block", "block-near-6000") if strict else ():
            yield _case("plain", fill, type_name, columns, strict)


def _case(route: str, fill: str, type_name: str, columns: int, strict: bool) -> tuple[str, Trial]:
    name = f"{route} fill={fill} type={type_name} columns={columns}"
    return name, mirrored(_route, route, (FILLS | STRICT_FILLS)[fill], type_name, columns, strict=strict)


def _route(route: str, fill: Fill, type_name: str, columns: int, mirror: Mirror, rng: Generator) -> list[Node]:
    def extreme() -> Node:
        values = rng.standard_normal((RUNS, columns, _WIDTH))
        fill(values, rng)
        return mirror.input(values)

    def norm(node: Node) -> Node:
        return mirror.mul(mirror.rms_norm(node), rng.uniform(0.5, 1.5, _WIDTH))

    x = extreme()
    if route in ("norm", "siblings"):
        x = norm(x)
    elif route == "swiglu":
        x = mirror.swiglu(mirror.input(rng.standard_normal(x.values.shape)), x)
    elif route == "fwht":
        x = mirror.reshape(mirror.fwht(mirror.reshape(mirror.mul(x, hadamard.signs(_WIDTH)), _FWHT_BLOCK)), _WIDTH)
    elif route == "post-norm":
        x = norm(mirror.add(norm(x), x))
    types = [type_name, "Q6_K", "Q4_0"] if route == "siblings" else [type_name]
    products = [mirror.mul_mat(matrix(name, _ROWS, _WIDTH, seed), x) for seed, name in enumerate(types)]
    return list(map(mirror.add_zeros, products)) if route == "plain" and columns > 1 else products


def _closed(gate: int, type_name: str, columns: int, mirror: Mirror, rng: Generator) -> list[Node]:
    gates = rng.standard_normal((RUNS, columns, _WIDTH))
    _in_one_block(lambda block: gate + block / 4)(gates, rng)
    up = 0.05 * rng.uniform(0.5, 1.5, gates.shape) * rng.choice([-1, 1], gates.shape)
    return [mirror.mul_mat(matrix(type_name, _ROWS, _WIDTH), mirror.swiglu(mirror.input(gates), mirror.input(up)))]
