#pragma once

// How the split-K kernels share out their work. A block takes a few query heads of one unit, and one split of its rows.
// A row goes to a team of adjacent lanes, with one piece each.

#include "attn-operands.cuh"

static constexpr int ATTN_TEAM_ROWS = 4; // that a team loads at a time
static constexpr int ATTN_MAX_HEADS = 4; // of a block; each costs a thread 16 registers

struct attn_grid {
    attn_units units;
    int        log_lanes; // of a team
    int        n_tiles;   // of query heads, in a unit
    int        n_splits;

    // For rows of up to head_size values, and up to n_rows of them a unit.
    static attn_grid of(const ggml_backend_cuda_context & ctx, const attn_units & units, const int head_size, const int n_rows) {
        attn_grid grid = {units, 0, attn_ceil_div(units.n_group, ATTN_MAX_HEADS), 1};
        while (ATTN_PIECE << grid.log_lanes < head_size) {
            ++grid.log_lanes;
        }
        grid.n_splits = std::max(1, std::min(attn_wave(ctx)/(units.count*grid.n_tiles), attn_ceil_div(n_rows, grid.block_rows())));
        return grid;
    }

    __host__ __device__ int block_rows() const {
        return (ATTN_THREADS >> log_lanes)*ATTN_TEAM_ROWS;
    }

    // Calls f with the type and the heads of a block as constants, and with the shape of the launch.
    template <typename F>
    void launch(const ggml_type type, cudaStream_t stream, const F & f) const {
        const ggml_cuda_kernel_launch_params params(dim3(units.count*n_splits*n_tiles), dim3(ATTN_THREADS), 0, stream);
        attn_with_type(type, [&](auto constant) {
            if (units.n_group == 1) {
                f(constant, std::integral_constant<int, 1>(), params);
            } else {
                f(constant, std::integral_constant<int, ATTN_MAX_HEADS>(), params);
            }
        });
    }
};

// One thread's share.
template <int heads>
struct attn_team {
    attn_unit unit;
    int       first_head; // in the unit
    int       n_heads;
    int       split;
    int       lanes;
    int       lane;
    int       index;      // of the team in the block

    // Splits take the block's worth of rows in turn, so they stay even however short a list is.
    int first_row;
    int row_step;

    __device__ __forceinline__ explicit attn_team(const attn_grid & grid) {
        unit       = grid.units[blockIdx.x/grid.n_tiles/grid.n_splits];
        first_head = blockIdx.x % grid.n_tiles*heads;
        n_heads    = min(heads, grid.units.n_group - first_head);
        split      = blockIdx.x/grid.n_tiles % grid.n_splits;
        lanes      = 1 << grid.log_lanes;
        lane       = threadIdx.x & (lanes - 1);
        index      = threadIdx.x >> grid.log_lanes;
        first_row  = split*grid.block_rows();
        row_step   = grid.n_splits*grid.block_rows();
    }

    // The lane's piece of each query, with all but its n_channels largest channels zeroed. For the whole block, once.
    __device__ __forceinline__ void load_queries(float (&queries)[heads][ATTN_PIECE], const attn_rows & q, const int n_group, const int n_channels) const {
        __shared__ float staged[heads][ATTN_MAX_HEAD];

        // As integers, since fast math takes denormals for zero. A NaN counts as infinite.
        const auto magnitude = [](const float x) { return min(__float_as_int(x) & 0x7fffffff, 0x7f800000); };

#pragma unroll
        for (int h = 0; h < heads; ++h) {
            const char * row = q.row(unit.i1, unit.i2*n_group + first_head + h, unit.i3);

            for (int c = threadIdx.x; c < lanes*ATTN_PIECE; c += ATTN_THREADS) {
                const float x = h < n_heads && c < q.n ? q.value(row, c) : 0.0f;

                int larger = 0;
                if (n_channels < q.n && h < n_heads) {
                    for (int j = 0; j < q.n; ++j) {
                        larger += magnitude(q.value(row, j)) + (j < c) > magnitude(x);
                    }
                }
                staged[h][c] = larger < n_channels ? x : 0.0f;
            }
        }
        __syncthreads();

#pragma unroll
        for (int i = 0; i < heads*ATTN_PIECE; ++i) {
            queries[i/ATTN_PIECE][i % ATTN_PIECE] = staged[i/ATTN_PIECE][lane*ATTN_PIECE + i % ATTN_PIECE];
        }
    }

    // Zeros for a negative row, and beyond the end of a row.
    template <ggml_type type>
    __device__ __forceinline__ attn_piece<type> load(const attn_rows & x, const int row) const {
        attn_piece<type> piece = {};
        if (row >= 0 && lane*ATTN_PIECE < x.n) {
            piece.load(x.row(row, unit.i2, unit.i3), lane);
        }
        return piece;
    }

    // Every lane gets its team's sums. For the whole warp.
    __device__ __forceinline__ void sum(float (&x)[ATTN_TEAM_ROWS][heads]) const {
#pragma unroll
        for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
            if (offset < lanes) {
#pragma unroll
                for (int i = 0; i < ATTN_TEAM_ROWS*heads; ++i) {
                    x[i/heads][i % heads] += ggml_cuda_shfl_xor(x[i/heads][i % heads], offset);
                }
            }
        }
    }
};
