"""The parts of a layer that kernels fuse, built as llama.cpp builds them, with random sizes, formats and options."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from harness.check import rope
from harness.check.formats import FORMATS
from harness.check.trial import Array
from harness.check.twin import Builder, Fill, Pattern
from harness.execute.ggml import HINT_HADAMARD, Tensor
from harness.models import hadamard

T = TypeVar("T")

_F32 = 4
_PREC_F32 = 10
_EPS = 1e-6
_GDN_HEAD, _GDN_TAPS = 128, 4


def _pick(rng: Generator, *options: T) -> T:
    return options[rng.integers(len(options))]


def _hidden(b: Builder, rng: Generator) -> Tensor:
    """The scaling puts it in the compute buffer, where a later node can take its memory."""
    return b.op("scale", b.input([_pick(rng, 256, 512, 768), _pick(rng, 1, 1, 1, 1, 2, 3, 5, 8)]), 1.5)


def _columns(x: Tensor) -> int:
    return int(np.prod(x.shape[1:]))


def _norm(b: Builder, rng: Generator, x: Tensor) -> Tensor:
    return b.op("mul", b.op("rms_norm", x, _EPS), b.weight(rng.uniform(0.5, 1.5, x.shape[0])))


def _project(b: Builder, rng: Generator, x: Tensor, rows: int, *, bias: bool = False) -> Tensor:
    y = b.product(_pick(rng, *FORMATS), rows, x)
    return b.op("add", y, b.weight(rng.standard_normal(rows))) if bias else y


def _ffn(b: Builder, rng: Generator, x: Tensor) -> Tensor:
    """Upstream fuses a gate and an up projection of one format, so most are."""
    rows, bias, gate_type = _pick(rng, 256, 512), rng.random() < 0.25, _pick(rng, *FORMATS)
    halves = []
    for type_name in (gate_type, _pick(rng, gate_type, gate_type, _pick(rng, *FORMATS))):
        y = b.product(type_name, rows, x)
        halves.append(b.op("add", y, b.weight(rng.standard_normal(rows))) if bias else y)
    return _project(b, rng, b.op(_pick(rng, "swiglu_split", "geglu_split"), *halves), x.shape[0])


def norm(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    normed = _norm(b, rng, x) if rng.random() < 0.7 else b.op("rms_norm", x, _EPS)
    b.do("output", _project(b, rng, normed, int(rng.integers(32, 200)), bias=rng.random() < 0.5))


def residual(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    y = _project(b, rng, b.op("silu", x) if rng.random() < 0.5 else x, x.shape[0], bias=rng.random() < 0.5)
    x = b.op("add", *_pick(rng, (y, x), (x, y)))
    b.do("output", b.op("add", _project(b, rng, _norm(b, rng, x), x.shape[0]), x))


def glu(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    b.do("output", b.op("add", _ffn(b, rng, _norm(b, rng, x)), x))


def siblings(b: Builder, rng: Generator) -> None:
    x, bias = _norm(b, rng, _hidden(b, rng)), rng.random() < 0.5
    for _ in range(rng.integers(2, 6)):
        b.do("output", b.op("scale", _project(b, rng, x, int(rng.integers(32, 130)), bias=bias), 2.0))


def fwht(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    width, block = x.shape[0], _pick(rng, 64, 512 if x.shape[0] == 512 else 256)
    y = b.op("mul", _norm(b, rng, x) if rng.random() < 0.7 else x, b.weight(hadamard.signs(width).astype(np.float32)))
    dense = b.weight(hadamard.transform(np.eye(block), block))
    y = b.op("mul_mat", dense, b.op("reshape_2d", y, block, width // block * _columns(x)), hint=HINT_HADAMARD)
    y = b.op("reshape_2d", y, width, _columns(x))
    b.do("output", b.op("add", _project(b, rng, y, width), x))
    if rng.random() < 0.5:
        b.do("output", _project(b, rng, y, 40))


def post_norm(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    x = b.op("add", _norm(b, rng, _project(b, rng, x, x.shape[0])), x)
    b.do("output", b.op("add", _norm(b, rng, _ffn(b, rng, _norm(b, rng, x))), x))


def attend(b: Builder, q: Tensor, caches: Sequence[Tensor], mask: Fill) -> Tensor:
    """From Q as [head, heads, tokens] and the caches of K and V, to the input of the output projection."""
    head, heads, tokens = (*q.shape, 1, 1)[:3]
    width, cells = caches[0].shape
    row = caches[0].nbytes // cells
    operands = [b.op("permute", q, 0, 2, 1, 3)]
    for cache in caches:
        view = b.op("view_3d", cache, head, width // head, cells, row * head // width, row, 0)
        operands.append(b.op("permute", view, 0, 2, 1, 3))
    result = b.op("flash_attn_ext", *operands, b.input([cells, tokens], mask, "f16"), head**-0.5, 0.0, 0.0)
    b.set("prec_set_acc", result, _PREC_F32)
    return b.op("reshape_2d", result, head * heads, tokens)


def attention(b: Builder, rng: Generator) -> None:
    """The projections, RoPE, the stores, attention and the output projection."""
    x = _hidden(b, rng)
    head, kv_heads, group = _pick(rng, (64, 2, 2), (64, 4, 3), (128, 2, 1), (128, 2, 4), (128, 2, 7), (256, 1, 2))
    tokens, cells, mode = _columns(x), _pick(rng, 256, 256, 768), _pick(rng, *rope.MODES)
    bias, normed, scaled, yarn = rng.random(4) < (0.3, 0.5, 0.25, 0.25)
    copies = 4 if mode == "imrope" else 1
    positions = b.input([copies * tokens], lambda rng: rng.integers(500, size=copies * tokens), "i32")
    factors = b.weight(rng.uniform(1, 8, head // 2)) if scaled else None
    source = _norm(b, rng, x)

    def heads(count: int, turned: bool) -> Tensor:
        y = b.op("reshape_3d", _project(b, rng, source, head * count, bias=bias), head, count, tokens)
        if turned:
            y = rope.rotate(b.op, _norm(b, rng, y) if normed else y, positions, mode, factors=factors, yarn=yarn)
        return y

    def mask(rng: Generator) -> Array:
        """It leaves few rows, and the new ones among them, so that each shows in the result."""
        seen = (rng.random((tokens, cells)) < 0.02) | (np.arange(cells) >= cells - 8)
        return np.where(seen, 0, -np.inf)

    q, v, k = heads(kv_heads * group, True), heads(kv_heads, False), heads(kv_heads, True)
    width, cache_type = head * kv_heads, _pick(rng, "f16", "f16", "q8_0")
    caches = [b.cache([width, cells], type_name=cache_type) for _ in range(2)]
    for cache, y in zip(caches, (k, v), strict=True):
        rows = b.input([tokens], lambda rng: cells - 1 - rng.permutation(8)[:tokens], "i64")
        b.op("set_rows", cache, b.op("view_2d", y, width, tokens, width * _F32, 0), rows)
    b.do("output", b.op("add", _project(b, rng, attend(b, q, caches, mask), x.shape[0]), x))


def delta_net_step(b: Builder, rng: Generator, x: Tensor) -> tuple[Tensor, Tensor]:
    """One token of each sequence from the caches and back. Returns the step's output and its new state, as views."""
    head, seqs, (k_heads, v_heads) = _GDN_HEAD, _columns(x), _pick(rng, (1, 2), (2, 2))
    channels, outputs = head * (2 * k_heads + v_heads), head * v_heads * seqs
    ids = b.input([seqs], lambda rng: rng.permutation(seqs + 1)[:seqs], "i32")
    convs, states = (b.cache([size, seqs + 1]) for size in ((_GDN_TAPS - 1) * channels, head * head * v_heads))

    def store(values: Tensor, cache: Tensor) -> None:
        row = cache.shape[0] * _F32
        b.op("cpy", values, b.op("view_2d", cache, cache.shape[0], seqs, row, row))

    def heads(first: int, count: int) -> Tensor:
        row = channels * _F32
        return b.op("view_4d", mixed, head, count, 1, seqs, head * _F32, row, row, first * head * _F32)

    def l2_norm(y: Tensor) -> Tensor:
        return b.op("scale", b.op("rms_norm", y, _EPS / head), head**-0.5)

    def gate() -> Tensor:
        return b.op("mul_mat", b.weight(rng.standard_normal((v_heads, x.shape[0])) / np.sqrt(x.shape[0])), x)

    past = b.op("reshape_3d", b.op("get_rows", convs, ids), _GDN_TAPS - 1, channels, seqs)
    qkv = b.op("reshape_3d", _project(b, rng, x, channels), channels, 1, seqs)
    window = b.op("concat", past, b.op("transpose", qkv), 0)
    store(b.op("view_3d", window, _GDN_TAPS - 1, channels, seqs, _GDN_TAPS * _F32, window.nbytes // seqs, _F32), convs)
    state = b.op("reshape_4d", b.op("get_rows", states, ids), head, head, v_heads, seqs)
    mixed = b.op("silu", b.op("ssm_conv", window, b.weight(rng.standard_normal((channels, _GDN_TAPS)) / 2)))
    q, k, v = l2_norm(heads(0, k_heads)), l2_norm(heads(k_heads, k_heads)), heads(2 * k_heads, v_heads)
    decay = b.op("add", b.op("reshape_3d", gate(), v_heads, 1, seqs), b.weight(rng.standard_normal(v_heads)))
    decay = b.op("mul", b.op("softplus", decay), b.weight(-rng.uniform(0.1, 0.5, v_heads)))
    decay = b.op("reshape_4d", decay, 1, v_heads, 1, seqs)
    beta = b.op("sigmoid", b.op("reshape_4d", gate(), 1, v_heads, 1, seqs))
    step = b.op("gated_delta_net", q, k, v, decay, beta, state, 1)

    def part(rows: int, offset: int) -> Tensor:
        sizes = (head, v_heads, 1) if rows == 1 else (head, rows, v_heads)
        return b.op("view_4d", step, *sizes, seqs, *(int(size) * _F32 for size in np.cumprod(sizes)), offset * _F32)

    new_state = part(head, outputs)
    store(new_state, states)
    return part(1, 0), new_state


def delta_net(b: Builder, rng: Generator) -> None:
    x = _hidden(b, rng)
    source = _norm(b, rng, x)
    output, _ = delta_net_step(b, rng, source)
    width, seqs = output.shape[0] * output.shape[1], _columns(x)
    normed = _norm(b, rng, output)
    z = b.op("reshape_4d", _project(b, rng, source, width), *output.shape[:2], 1, seqs)
    gated = b.op("reshape_2d", b.op("mul", normed, b.op("silu", z)), width, seqs)
    b.do("output", b.op("add", _project(b, rng, gated, x.shape[0]), x))


PATTERNS: dict[str, Pattern] = {
    pattern.__name__.replace("_", "-"): pattern
    for pattern in (norm, residual, glu, siblings, fwht, post_norm, attention, delta_net)
}
