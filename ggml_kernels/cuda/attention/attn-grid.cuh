#pragma once

// How the split-K kernels share out their work. A block takes a few query heads of one group, and one split of its rows.

#include "attn-operands.cuh"

// One block's share. Splits take a step's worth of rows in turn, so they stay even however short a list is.
struct attn_share {
    attn_group group;
    int        first_head; // in the group
    int        n_heads;
    int        split;
    int        n_splits;
};

struct attn_grid {
    static constexpr int min_rows = 64; // that pay for a split

    attn_groups groups;
    int         heads;   // of a block
    int         n_tiles; // of query heads, in a group
    int         n_splits;

    // For up to n_rows a group, and a device that holds `wave` blocks at once.
    static attn_grid of(const int wave, const attn_groups & groups, const int heads, const int n_rows) {
        const int n_tiles = attn_ceil_div(groups.group_size, heads);
        return {groups, heads, n_tiles, std::max(1, std::min(wave/(groups.count*n_tiles), attn_ceil_div(n_rows, min_rows)))};
    }

    int blocks() const {
        return groups.count*n_splits*n_tiles;
    }

    __device__ __forceinline__ attn_share share() const {
        const int first_head = blockIdx.x % n_tiles*heads;
        return {groups[blockIdx.x/n_tiles/n_splits], first_head, min(heads, groups.group_size - first_head), (int) blockIdx.x/n_tiles % n_splits, n_splits};
    }
};
