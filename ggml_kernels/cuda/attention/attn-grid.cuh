#pragma once

// How the split-K kernels share out their work. A block takes a few query heads of one unit, and one split of its rows.

#include "attn-operands.cuh"

// One block's share. Splits take a step's worth of rows in turn, so they stay even however short a list is.
struct attn_share {
    attn_unit unit;
    int       first_head; // in the unit
    int       n_heads;
    int       split;
    int       n_splits;
};

struct attn_grid {
    static constexpr int min_rows = 64; // that pay for a split

    attn_units units;
    int        heads;   // of a block
    int        n_tiles; // of query heads, in a unit
    int        n_splits;

    // For up to n_rows a unit, and a device that holds `wave` blocks at once.
    static attn_grid of(const int wave, const attn_units & units, const int heads, const int n_rows) {
        const int n_tiles = attn_ceil_div(units.n_group, heads);
        return {units, heads, n_tiles, std::max(1, std::min(wave/(units.count*n_tiles), attn_ceil_div(n_rows, min_rows)))};
    }

    int blocks() const {
        return units.count*n_splits*n_tiles;
    }

    __device__ __forceinline__ attn_share share() const {
        const int first_head = blockIdx.x % n_tiles*heads;
        return {units[blockIdx.x/n_tiles/n_splits], first_head, min(heads, units.n_group - first_head), (int) blockIdx.x/n_tiles % n_splits, n_splits};
    }
};
