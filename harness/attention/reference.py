"""The definitions of exact attention and of each version of the ladder, in NumPy. The kernels are held to these.

Each function serves one KV head: q is (heads of the group, queries, d), k is (n, d) and v is (n, d_v).
A mask is (queries, n). The result is (heads, queries, d_v), in float64.

A version attends among n' = `n_rows` rows of d' = `n_channels` channels, where n' divides n and d' divides d. The
kernels convert their inputs to F32 and compute in F32, but for what tensor cores round.

To add a version: give it a line in ggml-attn-ladder.h, a CPU kernel in ggml-cpu/attn/NAME.cpp that defines
ggml_cpu_attn_NAME, its files in series.toml, and a function of its name here. For CUDA, add the folder ladder/NAME/ and
a line in `attn_versions` of ladder/attn.cu. The C API, `harness eval` and test-backend-ops then know it. A new backend
adds the two ops to its supports_op and its dispatch. RPC reports them unsupported, since it cannot ask the remote
device, and the meta backend takes them only unsplit.
"""

import math
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

Array = NDArray[Any]

_QUERIES_AT_ONCE = 256
_PARTITION = 64
_CENTRE_SAMPLES = 32
_QUERY_TILE = 128
_KEY_RUN = 64
_KEY_GROUPS = 4
_STEP_BOUND = 1 / 128
_FAINT_WEIGHT = 1 / 32
_SIGN_BITS = 0x9E3779B97F4A7C15


def exact(q: Array, k: Array, v: Array, mask: Array | None = None, *, scale: float | None = None) -> Array:
    scale = scale or 1 / math.sqrt(q.shape[-1])
    k, v = k.astype(np.float64), v.astype(np.float64)
    parts = []
    for start in range(0, q.shape[1], _QUERIES_AT_ONCE):
        some = slice(start, start + _QUERIES_AT_ONCE)
        parts.append(_weighted_mean(scale * (q[:, some] @ k.T) + (0 if mask is None else mask[some]), v))
    return np.concatenate(parts, axis=1)


def pool(
    q: Array,
    k: Array,
    v: Array,
    *,
    n_rows: int | None = None,
    n_channels: int | None = None,
    scale: float | None = None,
) -> Array:
    """Attention among the means of tiles of n / n' rows by d / d' channels, each result repeated over its tile.

    One query keeps its own row. So d / d' divides V's head size too, and n / n' the number of queries unless that is 1.
    The default scale is 1 / sqrt(d'). It takes F16 and F32, and no mask.
    """
    n, d = k.shape
    rows = n // n_rows if n_rows else math.gcd(n, 4)
    columns = d // n_channels if n_channels else math.gcd(d, 4)
    query_rows = 1 if q.shape[1] == 1 else rows

    def tile_means(x: Array, height: int) -> Array:
        tiles = x.reshape(*x.shape[:-2], -1, height, x.shape[-1] // columns, columns)
        return np.asarray(tiles.mean(axis=(-3, -1), dtype=np.float64))

    reduced = exact(tile_means(q, query_rows), tile_means(k, rows), tile_means(v, rows), scale=scale)
    return reduced.repeat(query_rows, axis=1).repeat(columns, axis=2)


def refine(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    n_rows: int | None = None,
    n_channels: int | None = None,
    block: int | None = None,
    window: int = 64,
    pooled: bool = False,
    spread: float = 1.0,
    scale: float | None = None,
    summary_type: type = np.float32,
) -> Array:
    """Ranks blocks of rows by their summaries, and attends to the best. With n' = n it is exact.

    A block's summary is the mean and the population standard deviation of its keys, and the mean of its values.
    `summary_type` is np.float16 unless K is stored as F32. A block of one row is that row, unrounded. For each query:

    1. The candidates are all blocks. With a mask they are those whose entries are all 0, less the block of the first
       visible row and the blocks of the last `window` visible rows.
    2. Each head keeps its d' channels of largest magnitude, the lower index first among equals.
    3. A candidate's score is scale * (q . mean + spread * |q| . std), and its rank the largest log-softmax of its
       scores over the heads of the group.
    4. The group selects the n' / `block` best, the lower index first among equals.
    5. One softmax a head covers the selected rows and every visible row outside the candidates. With `pooled`, each
       other candidate counts as one row of its means, with ln(block) added to its logit. A query that sees no row gets
       zeros.
    """
    n, d = k.shape
    n_rows, n_channels = n_rows or n // math.gcd(n, 8), n_channels or d
    block = block or (math.gcd(n_rows, 16) if n_channels == d else 1)
    scale = scale or 1 / math.sqrt(d)
    q, k, v = (x.astype(np.float64) for x in (q, k, v))

    keys, values = k.reshape(-1, block, d), v.reshape(-1, block, v.shape[1])
    mean, std, value_mean = (
        x.astype(summary_type if block > 1 else np.float64) for x in (keys.mean(1), keys.std(1), values.mean(1))
    )

    result = np.empty((*q.shape[:2], v.shape[1]))
    for index, heads in enumerate(q.swapaxes(0, 1)):
        entries = np.zeros(n) if mask is None else mask[index].astype(np.float64)
        candidates = np.arange(n // block) if mask is None else _candidates(entries, block, window)
        passed_over = candidates[:0]
        if len(candidates) > n_rows // block:
            reduced = _largest_channels(heads, n_channels)
            scores = scale * (reduced @ mean[candidates].T + spread * np.abs(reduced) @ std[candidates].T)
            passed_over = candidates[_best_first(scores)[n_rows // block :]]

        logits = scale * heads @ k.T + entries
        logits.reshape(len(heads), -1, block)[:, passed_over] = -np.inf
        stand_ins = passed_over if pooled else passed_over[:0]
        logits = np.hstack([logits, scale * heads @ mean[stand_ins].T + math.log(block)])
        result[:, index] = _weighted_mean(logits, np.vstack([v, value_mean[stand_ins]]))
    return result


def sketch(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    n_rows: int | None = None,
    n_channels: int | None = None,
    block: int | None = None,
    window: int = 64,
    spread: float = 1.0,
    scale: float | None = None,
) -> Array:
    """Ranks single rows by one bit for each value of K, and attends to the best. With n' = n it is exact.

    Candidates and channels are those of `refine`, with blocks of at most 16 rows. A block's sketch is its mean and
    deviation in F16, and a bit for each value that says whether it lies below the mean. That estimates a key as mean -+
    spread * std.

    The candidates go round-robin into partitions of at most 64, so that each is an even sample of the sequence. Each
    partition ranks its rows as `refine` ranks blocks, and selects its share of the n'. It needs nothing from the
    others, which lets one launch do all of it. Ranking whole blocks would waste the budget on the neighbours of the
    rows that matter.
    """
    n, d = k.shape
    n_rows, scale = n_rows or n // math.gcd(n, 8), scale or 1 / math.sqrt(d)
    block = block or math.gcd(n_rows, 16)

    q, keys = q.astype(np.float64), k.astype(np.float32).reshape(-1, block, d)
    mean, std = (x[:, None].astype(np.float16).astype(np.float64) for x in (keys.mean(1), keys.std(1)))
    estimates = (mean + spread * np.where(keys < mean, -std, std)).reshape(n, d)
    rows_of = np.arange(n).reshape(-1, block)

    entries = np.zeros((q.shape[1], n)) if mask is None else mask.astype(np.float64)
    for heads, kept in zip(q.swapaxes(0, 1), entries, strict=True):
        candidates = np.arange(n // block) if mask is None else _candidates(kept, block, window)
        count = math.ceil(len(candidates) / _PARTITION)
        partitions = [rows_of[candidates[i::count]].ravel() for i in range(count)]
        ends = np.cumsum([0, *map(len, partitions)])
        shares = np.diff(min(n_rows, ends[-1]) * ends // max(ends[-1], 1))
        for rows, share in zip(partitions, shares, strict=True):
            scores = scale * _largest_channels(heads, n_channels or d) @ estimates[rows].T
            kept[rows[_best_first(scores)[share:]]] = -np.inf
    return exact(q, k, v, entries, scale=scale)


def rotate(q: Array, k: Array, v: Array, mask: Array | None = None, *, scale: float | None = None) -> Array:
    """Attends to all rows, with logits from Q and K in 8 bits. So n' = n and d' = d, which is a power of two.

    Q, K and V are rounded to F16, and so are the centre and K without it. Rows that no query sees play no part.

    1. K loses its centre, which softmax does not notice: the mean of the seen rows among 32 evenly spaced ones.
    2. Fixed signs and the Hadamard transform rotate each row of Q and K, which spreads its large channels over all.
    3. Each query, and each group of keys, is rounded to whole steps, of which its largest value has 127. A run of 64
       keys has four groups, which take them two at a time, as the threads of a tensor core do.
    4. The queries form tiles of 128, head by head within each token. Rounding moves a logit by about 17 times
       scale * sqrt(d) * its two steps. Where that product can exceed 1/128 for a tile, the tile is exact in F16.
    5. In the others the weight of a logit x in base 2 is 2^x at whole x, and linear in between. That moves it by 1.8%,
       in the root mean square.
    6. The rows form t tiles of 128, or of 64 for heads of over 128. Each half of a tile of queries leaves out the
       values of one that the mask shows in full, if for each query it holds under 1 / (32 t) of the weight so far. So
       at most 1/32 of any query's weight loses its values. A GPU that splits the rows over blocks leaves out fewer.
    """
    (heads, tokens, d), n = q.shape, len(k)
    scale = scale or 1 / math.sqrt(d)
    mask = np.zeros((tokens, n)) if mask is None else mask.astype(np.float64)
    seen = np.asarray((mask > -np.inf).any(axis=0))
    k, v = (np.where(seen[:, None], x, 0).astype(np.float16).astype(np.float64) for x in (k, v))

    samples = (2 * np.arange(_CENTRE_SAMPLES) + 1) * n // (2 * _CENTRE_SAMPLES)
    centre = k[samples].sum(axis=0) / max(seen[samples].sum(), 1)
    rotated_q, rotated_k = _rotated(q), _rotated(k - centre.astype(np.float16)) * seen[:, None]
    q_steps = _steps(rotated_q)
    groups = np.arange(n) // _KEY_RUN * _KEY_GROUPS + np.arange(n) // 2 % _KEY_GROUPS
    group_steps = np.zeros((groups.max() + 1, 1))
    np.maximum.at(group_steps, groups, _steps(rotated_k))
    k_steps = group_steps[groups]
    rounded = np.round(rotated_q / q_steps) * q_steps, np.round(rotated_k / k_steps) * k_steps

    tiles = np.arange(tokens * heads).reshape(tokens, heads, 1).swapaxes(0, 1) // _QUERY_TILE
    coarse = abs(scale) * math.sqrt(d) * q_steps * k_steps.max() > _STEP_BOUND
    precise = exact(q.astype(np.float16), k, v, mask, scale=scale)

    queries = rounded[0].swapaxes(0, 1).reshape(-1, d)
    parts = []
    for start in range(0, len(queries), _QUERY_TILE):
        some = np.arange(start, min(start + _QUERY_TILE, len(queries)))
        parts.append(_attend_roughly(scale * queries[some] @ rounded[1].T, mask[some // heads], v, d))
    rough = np.concatenate(parts).reshape(tokens, heads, -1).swapaxes(0, 1)
    return np.where(np.isin(tiles, tiles[coarse]), precise, rough)


def _attend_roughly(logits: Array, mask: Array, v: Array, d: int) -> Array:
    """Steps 5 and 6 of `rotate`, for one tile of queries."""
    rows, n = 64 if d > 128 else 128, len(v)
    x = (logits + mask) / math.log(2)
    top = np.ceil(x.max(axis=1, keepdims=True))
    whole, fraction = np.divmod(np.maximum(x - np.where(top > -np.inf, top, 0), -2000), 1)
    weights = 2**whole * (1 + fraction)

    starts = np.arange(0, n, rows)
    full = np.logical_and.reduceat((mask == 0).all(axis=0), starts) & (starts + rows <= n)
    held = np.add.reduceat(weights, starts, axis=1)
    faint = held < _FAINT_WEIGHT / len(starts) * held.cumsum(axis=1)
    skipped = full & np.logical_and.reduceat(faint, np.arange(0, len(x), _QUERY_TILE // 2))
    kept = ~skipped[np.arange(len(x)) // (_QUERY_TILE // 2)][:, np.arange(n) // rows]
    # The largest weight is above 1/2, so only an empty sum is below that.
    return np.asarray((weights * kept) @ v / np.maximum(weights.sum(axis=1, keepdims=True), 0.5))


def _rotated(x: Array) -> Array:
    d = x.shape[-1]
    signs = [-1 if _SIGN_BITS >> (channel // 32 * 8 + channel % 8) % 64 & 1 else 1 for channel in range(d)]
    return np.asarray(x.astype(np.float16).astype(np.float64) * signs @ scipy.linalg.hadamard(d) / math.sqrt(d))


def _steps(rows: Array) -> Array:
    return np.asarray(np.maximum(np.abs(rows).max(axis=-1, keepdims=True), 1e-30) / 127)


def _best_first(scores: Array) -> Array:
    """The columns, by the largest share that any head gives them."""
    return np.argsort(-scipy.special.log_softmax(scores, axis=1).max(axis=0), kind="stable")


def _candidates(entries: Array, block: int, window: int) -> Array:
    visible = np.flatnonzero(entries > -np.inf)
    always_exact = np.concatenate([visible[:1], visible[::-1][:window]]) // block
    return np.setdiff1d(np.flatnonzero((entries.reshape(-1, block) == 0).all(axis=1)), always_exact)


def _largest_channels(heads: Array, count: int) -> Array:
    reduced = heads.copy()
    np.put_along_axis(reduced, np.argsort(-np.abs(heads), axis=1, kind="stable")[:, count:], 0, axis=1)
    return reduced


def _weighted_mean(logits: Array, values: Array) -> Array:
    """The softmax of the logits times the values, and zeros where every logit is -inf."""
    top = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(top > -np.inf, top, 0))
    # The largest weight is 1, so only an empty sum is below that.
    return np.asarray(weights @ values / np.maximum(weights.sum(axis=-1, keepdims=True), 1))
