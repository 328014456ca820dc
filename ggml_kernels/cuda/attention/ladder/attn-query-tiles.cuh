#pragma once

// How the kernels for many queries share out their work.
// All the query heads of one slice and KV head meet the same K and V. They are packed as the rows of one matrix, and a block takes a tile of those.

#include "ggml-cuda/attention/attn-operands.cuh"

// One row of a tile. A row that the batch lacks stands in for one that it has, so it can be read, but must not be written.
struct attn_tile_row {
    attn_group group;
    int        head; // in the group
    bool       exists;

    __device__ __forceinline__ const char * query(const attn_rows & q, const attn_groups & groups) const {
        return q.row(group.i1, group.i2*groups.group_size + head, group.i3);
    }

    // Among the heads of the batch.
    __device__ __forceinline__ int64_t index(const attn_groups & groups) const {
        return (int64_t) group.index*groups.group_size + head;
    }
};

struct attn_query_tiles {
    static constexpr int tile_rows = 64;

    attn_groups groups;
    int         first_slice;
    int         n_slices;
    int         first_row; // of each matrix
    int         n_tiles;   // of each matrix

    static attn_query_tiles of(const attn_groups & groups) {
        const int first    = groups.first/groups.n_head_kv;
        const int last     = (groups.first + groups.count - 1)/groups.n_head_kv;
        const int n_slices = last/groups.n_queries - first/groups.n_queries + 1;

        return {groups, first/groups.n_queries, n_slices, n_slices > 1 ? 0 : first % groups.n_queries*groups.group_size,
                attn_ceil_div((int64_t) (n_slices > 1 ? groups.n_queries : last - first + 1)*groups.group_size, tile_rows)};
    }

    int count() const {
        return n_slices*groups.n_head_kv*n_tiles;
    }

    // Any row of the K or V of a tile.
    __device__ __forceinline__ const char * kv_row(const attn_rows & x, const int tile, const int row) const {
        return x.row(row, tile/n_tiles % groups.n_head_kv, first_slice + tile/n_tiles/groups.n_head_kv);
    }

    __device__ __forceinline__ attn_tile_row row(const int tile, const int r) const {
        const int row   = first_row + tile % n_tiles*tile_rows + r;
        const int i1    = row/groups.group_size;
        const int i2    = tile/n_tiles % groups.n_head_kv;
        const int i3    = first_slice + tile/n_tiles/groups.n_head_kv;
        const int index = (i3*groups.n_queries + i1)*groups.n_head_kv + i2 - groups.first;

        if (i1 >= groups.n_queries || index < 0 || index >= groups.count) {
            return {groups[0], 0, false};
        }
        return {{index, i1, i2, i3}, row % groups.group_size, true};
    }
};
