#pragma once

// One block selects among the candidates of a group, for refine.

#include "ggml-cuda/attention/ladder/attn-candidates.cuh"
#include "ggml-cuda/attention/ladder/attn-listed.cuh"
#include "ggml-cuda/rows/top-k-block.cuh"

// Joins the lanes' maxima, and their sums of exp(x - maximum).
static __device__ __forceinline__ float2 attn_warp_exp_sum(const float2 own) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const float maximum = warp_reduce_max<warp_size>(own.x);
    return make_float2(maximum, warp_reduce_sum<warp_size>(own.y*expf(own.x - maximum)));
}

template <typename X>
static __device__ __forceinline__ float attn_block_log_sum_exp(const X & x, const int n) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    __shared__ float2 of_warps[ATTN_MAX_THREADS/warp_size];

    const float2 none = make_float2(ATTN_NO_LOGIT, 0.0f);
    const int    lane = threadIdx.x % warp_size;

    float2 part = none;
#pragma unroll 8
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        part.x = fmaxf(part.x, x(i));
    }
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        part.y += expf(x(i) - part.x);
    }

    part = attn_warp_exp_sum(part);
    if (lane == 0) {
        of_warps[threadIdx.x/warp_size] = part;
    }
    __syncthreads();
    part = lane < (int) blockDim.x/warp_size ? of_warps[lane] : none;
    __syncthreads();

    part = attn_warp_exp_sum(part);
    return part.x + logf(part.y);
}

struct attn_select_args {
    attn_groups     groups;
    attn_candidates lists;
    const float *   scores; // [group][head][stride]
    float *         ranks;  // [group][stride], or nullptr if the scores serve as they are
    int             stride;
    bool            by_block; // whether a score is at its block's index, and not at the block's place in the list
    int32_t *       best;     // [group][lists.limit]: the selected blocks, in the order of the list
    int32_t *       others;   // [group][lists.blocks.size], or nullptr: the list, with -1 for those
    attn_counts *   counts;
};

// A thread takes `loads` times four ranks at a time. Resident ones are all that there are.
template <int loads, bool resident>
__launch_bounds__(ATTN_MAX_THREADS, 1)
static __global__ void attn_select(const attn_select_args args) {
    __shared__ top_k_shared shared;

    const attn_group   group  = args.groups[blockIdx.x];
    const attn_lists & blocks = args.lists.blocks;

    int32_t * best   = args.best + (int64_t) group.index*args.lists.limit;
    int32_t * others = args.others ? args.others + (int64_t) group.index*blocks.size : nullptr;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int n_rows = args.lists.rows.length(group);
    const int n      = blocks.length(group);
    const int n_best = args.lists.budget(group, n);

    if (threadIdx.x == 0) {
        args.counts[group.index] = {n_rows, n_best};
    }
    for (int i = threadIdx.x; others && i < blocks.size; i += blockDim.x) {
        others[i] = n_best < n ? blocks.get(group, i) : -1;
    }

    if (n_best == 0 || n_best == n) {
        for (int i = threadIdx.x; i < n_best; i += blockDim.x) {
            best[i] = blocks.get(group, i);
        }
        return;
    }

    const float * scores = args.scores + (int64_t) group.index*args.groups.group_size*args.stride;
    float *       ranks  = args.ranks ? args.ranks + (int64_t) group.index*args.stride : nullptr;

    for (int h = 0; ranks && h < args.groups.group_size; ++h) {
        const auto  score = [&](const int i) { return scores[(int64_t) h*args.stride + (args.by_block ? blocks.get(group, i) : i)]; };
        const float total = attn_block_log_sum_exp(score, n);

        // fmaxf drops a NaN.
        for (int i = threadIdx.x; i < n; i += blockDim.x) {
            ranks[i] = fmaxf(h == 0 ? -INFINITY : ranks[i], score(i) - total);
        }
    }
    shared.init();

    const ggml_cuda_row row = {ranks ? ranks : scores, n, 1};

    top_k_select<loads, resident, float4>(shared, n, n_best,
        [&](float4 (&values)[loads], const top_k_tile<loads> & tile) { row.load(values, rank_padding(), tile); },
        [&](const int slot, uint32_t, const uint32_t i) {
            best[slot] = blocks.get(group, i);
            if (others) {
                others[i] = -1;
            }
        });
}

static void attn_select_cuda(ggml_backend_cuda_context & ctx, const attn_select_args & args) {
    constexpr int loads = 4;

    const auto threads_for = [&](const int per_thread) { return std::max(64, GGML_PAD(attn_ceil_div(args.lists.blocks.size, per_thread), 64)); };

    // Many groups want small blocks. A few want many threads for their passes over the scores,
    // and few registers, so that the next launch can start beside them.
    const bool resident = args.groups.count >= attn_wave(ctx) && threads_for(4*loads) <= ATTN_MAX_THREADS;

    ggml_cuda_launch(resident ? attn_select<loads, true> : attn_select<1, false>,
        {dim3(args.groups.count), dim3(resident ? threads_for(4*loads) : std::min(threads_for(4), ATTN_MAX_THREADS)), 0, ctx.stream()}, args);
}
