#pragma once

// Dot products on any GPU. A row goes to a subwarp of adjacent lanes, with one vector each.

#include "ggml-cuda/attention/attn-grid.cuh"

static constexpr int ATTN_SUBWARP_ROWS  = 4; // that a subwarp loads at a time
static constexpr int ATTN_SUBWARP_HEADS = 4; // of a block; each costs a thread 16 registers

using attn_staged_query = float[ATTN_MAX_HEAD];

// The first n values of a share's queries in shared memory, with zeros for what does not exist.
// For the whole block. A barrier must come between the last read and the next call.
static __device__ __forceinline__ const attn_staged_query * attn_stage_queries(
        const attn_rows & q, const attn_share & share, const int group_size, const int n) {
    alignas(16) __shared__ attn_staged_query staged[ATTN_SUBWARP_HEADS];

    const auto row = [&](const int h) { return q.row(share.group.i1, share.group.i2*group_size + share.first_head + h, share.group.i3); };

    for (int c = threadIdx.x; c < n; c += ATTN_THREADS) {
        float x[ATTN_SUBWARP_HEADS];
#pragma unroll
        for (int h = 0; h < ATTN_SUBWARP_HEADS; ++h) {
            x[h] = h < share.n_heads && c < q.n ? q.value(row(h), c) : 0.0f;
        }
#pragma unroll
        for (int h = 0; h < ATTN_SUBWARP_HEADS; ++h) {
            staged[h][c] = x[h];
        }
    }
    __syncthreads();
    return staged;
}

// One thread's part in its block's share, for rows of up to head_size values.
template <int heads>
struct attn_subwarp {
    attn_share share;
    int        lanes;
    int        lane;
    int        index; // of the subwarp in the block
    int        count; // of subwarps
    int        first_row;
    int        row_step;

    __device__ __forceinline__ attn_subwarp(const attn_share & share, const int head_size) : share(share) {
        int log_lanes = 0;
        while (ATTN_VEC << log_lanes < head_size) {
            ++log_lanes;
        }
        lanes     = 1 << log_lanes;
        lane      = threadIdx.x & (lanes - 1);
        index     = threadIdx.x >> log_lanes;
        count     = ATTN_THREADS >> log_lanes;
        first_row = share.split*count*ATTN_SUBWARP_ROWS;
        row_step  = share.n_splits*count*ATTN_SUBWARP_ROWS;
    }

    // The lane's vector of each query, as attn_stage_queries gives it.
    __device__ __forceinline__ void load_queries(float (&queries)[heads][ATTN_VEC], const attn_rows & q, const int group_size) const {
        const attn_staged_query * staged = attn_stage_queries(q, share, group_size, lanes*ATTN_VEC);
#pragma unroll
        for (int i = 0; i < heads*ATTN_VEC; ++i) {
            queries[i/ATTN_VEC][i % ATTN_VEC] = staged[i/ATTN_VEC][lane*ATTN_VEC + i % ATTN_VEC];
        }
    }

    // Zeros for a negative row, and beyond the end of a row.
    template <ggml_type type>
    __device__ __forceinline__ attn_vec<type> load(const attn_rows & x, const int row) const {
        attn_vec<type> vec = {};
        if (row >= 0 && lane*ATTN_VEC < x.n) {
            vec.load(x.row(row, share.group.i2, share.group.i3), lane);
        }
        return vec;
    }

    // Every lane gets its subwarp's sums. For the whole warp.
    __device__ __forceinline__ void sum(float (&x)[ATTN_SUBWARP_ROWS][heads]) const {
#pragma unroll
        for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
            if (offset < lanes) {
#pragma unroll
                for (int i = 0; i < ATTN_SUBWARP_ROWS*heads; ++i) {
                    x[i/heads][i % heads] += ggml_cuda_shfl_xor(x[i/heads][i % heads], offset);
                }
            }
        }
    }
};

static int attn_subwarp_heads(const attn_groups & groups) {
    return groups.group_size == 1 ? 1 : ATTN_SUBWARP_HEADS;
}

// Calls f with the type and with attn_subwarp_heads as constants.
template <typename F>
static void attn_with_subwarp(const ggml_type type, const attn_groups & groups, const F & f) {
    attn_with_type(type, [&](auto constant) {
        if (attn_subwarp_heads(groups) == 1) {
            f(constant, std::integral_constant<int, 1>());
        } else {
            f(constant, std::integral_constant<int, ATTN_SUBWARP_HEADS>());
        }
    });
}
