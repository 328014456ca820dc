#pragma once

// How the kernels for many queries share out their work.
// All the query heads of one slice and KV head meet the same K and V. They are the rows of a panel, and a block takes a tile of those.

#include "ggml-cuda/attention/attn-operands.cuh"

// One row of a tile. A row that the batch lacks stands in for one that it has, so it can be read, but must not be written.
struct attn_panel_row {
    attn_unit unit;
    int       head; // in the unit
    bool      exists;

    __device__ __forceinline__ const char * query(const attn_rows & q, const attn_units & units) const {
        return q.row(unit.i1, unit.i2*units.n_group + head, unit.i3);
    }

    // Among the heads of the batch.
    __device__ __forceinline__ int64_t index(const attn_units & units) const {
        return (int64_t) unit.index*units.n_group + head;
    }
};

struct attn_panels {
    static constexpr int tile_rows = 64;

    attn_units units;
    int        first_slice;
    int        n_slices;
    int        first_row; // of each panel
    int        n_tiles;   // of each panel

    static attn_panels of(const attn_units & units) {
        const int first    = units.first/units.n_head_kv;
        const int last     = (units.first + units.count - 1)/units.n_head_kv;
        const int n_slices = last/units.n_queries - first/units.n_queries + 1;

        return {units, first/units.n_queries, n_slices, n_slices > 1 ? 0 : first % units.n_queries*units.n_group,
                attn_ceil_div((int64_t) (n_slices > 1 ? units.n_queries : last - first + 1)*units.n_group, tile_rows)};
    }

    int count() const {
        return n_slices*units.n_head_kv*n_tiles;
    }

    // Any row of the K or V of a tile.
    __device__ __forceinline__ const char * kv_row(const attn_rows & x, const int tile, const int row) const {
        return x.row(row, tile/n_tiles % units.n_head_kv, first_slice + tile/n_tiles/units.n_head_kv);
    }

    __device__ __forceinline__ attn_panel_row row(const int tile, const int r) const {
        const int row   = first_row + tile % n_tiles*tile_rows + r;
        const int i1    = row/units.n_group;
        const int i2    = tile/n_tiles % units.n_head_kv;
        const int i3    = first_slice + tile/n_tiles/units.n_head_kv;
        const int index = (i3*units.n_queries + i1)*units.n_head_kv + i2 - units.first;

        if (i1 >= units.n_queries || index < 0 || index >= units.count) {
            return {units[0], 0, false};
        }
        return {{index, i1, i2, i3}, row % units.n_group, true};
    }
};
