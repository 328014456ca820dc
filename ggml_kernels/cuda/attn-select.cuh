#pragma once

// One block selects among the candidates of a unit, for refine.

#include "attn-plan.cuh"
#include "attn-terms.cuh"

static constexpr int ATTN_DIGIT_BITS = 8;
static constexpr int ATTN_BINS       = 1 << ATTN_DIGIT_BITS;
static_assert(ATTN_BINS <= ATTN_MIN_THREADS, "each bin has a thread");

// Joins the lanes' maxima, and their sums of exp(x - maximum).
static __device__ __forceinline__ float2 attn_warp_exp_sum(const float2 own) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const float maximum = warp_reduce_max<warp_size>(own.x);
    return make_float2(maximum, warp_reduce_sum<warp_size>(own.y*expf(own.x - maximum)));
}

static __device__ __forceinline__ float attn_block_log_sum_exp(const float * x, const int n) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    __shared__ float2 of_warps[ATTN_MAX_THREADS/warp_size];

    const float2 none = make_float2(ATTN_NO_LOGIT, 0.0f);
    const int    lane = threadIdx.x % warp_size;

    float2 part = none;
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        part.x = fmaxf(part.x, x[i]);
    }
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        part.y += expf(x[i] - part.x);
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

// Integers in the order of the ranks, which are never NaN.
static __device__ __forceinline__ uint32_t attn_rank_key(const float rank) {
    const int bits = __float_as_int(rank);
    return bits < 0 ? 0u - bits : 0x80000000u + bits;
}

// The best ranks are those above a key, and the first few that equal it.
struct attn_cut {
    uint32_t key;
    int      ties;
};

// A radix select, for 0 < n_best <= n. Its first barrier comes before it reads a rank.
static __device__ __forceinline__ attn_cut attn_find_cut(const float * ranks, const int n, const int n_best) {
    __shared__ int      bins[ATTN_BINS];
    __shared__ attn_cut narrowed;

    const int bin = ATTN_BINS - 1 - threadIdx.x;

    attn_cut cut = {0, n_best};
    for (int shift = 32 - ATTN_DIGIT_BITS; shift >= 0; shift -= ATTN_DIGIT_BITS) {
        if (bin >= 0) {
            bins[bin] = 0;
        }
        __syncthreads();

        for (int i = threadIdx.x; i < n; i += blockDim.x) {
            if (const uint32_t digit = (attn_rank_key(ranks[i]) ^ cut.key) >> shift; digit < ATTN_BINS) {
                atomicAdd(&bins[digit], 1);
            }
        }
        __syncthreads();

        const int count  = bin >= 0 ? bins[bin] : 0;
        const int wanted = cut.ties - attn_block_scan(count).before;
        if (wanted > 0 && wanted <= count) {
            narrowed = {cut.key | (uint32_t) bin << shift, wanted};
        }
        __syncthreads();
        cut = narrowed;
    }
    return cut;
}

struct attn_select_args {
    attn_units      units;
    attn_candidates lists;
    float *         scores; // [unit][head][blocks.size]; the ranks take the place of the first head's
    int32_t *       order;  // [unit][blocks.size]: the selected blocks, then the others, each in the order of the list
    attn_counts *   counts;
};

__launch_bounds__(ATTN_MAX_THREADS)
static __global__ void attn_select(const attn_select_args args) {
    const attn_unit unit  = args.units[blockIdx.x];
    int32_t *       order = args.order + (int64_t) unit.index*args.lists.blocks.size;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int n_rows = args.lists.rows.length(unit);
    const int n      = args.lists.blocks.length(unit);
    const int n_best = args.lists.budget(unit, n);

    if (threadIdx.x == 0) {
        args.counts[unit.index] = {n_rows, n_best, n};
    }

    if (n_best == 0 || n_best == n) {
        for (int i = threadIdx.x; i < n; i += blockDim.x) {
            order[i] = args.lists.blocks.get(unit, i);
        }
        return;
    }

    float * ranks = args.scores + (int64_t) unit.index*args.units.n_group*args.lists.blocks.size;

    for (int h = 0; h < args.units.n_group; ++h) {
        const float * scores = ranks + (int64_t) h*args.lists.blocks.size;
        const float   total  = attn_block_log_sum_exp(scores, n);

        // fmaxf drops a NaN.
        for (int i = threadIdx.x; i < n; i += blockDim.x) {
            ranks[i] = fmaxf(h == 0 ? -INFINITY : ranks[i], scores[i] - total);
        }
    }

    const attn_cut cut = attn_find_cut(ranks, n, n_best);
    const attn_run run(n);

    int better = 0;
    int equal  = 0;
    for (int i = run.first; i < run.end; ++i) {
        better += attn_rank_key(ranks[i]) >  cut.key;
        equal  += attn_rank_key(ranks[i]) == cut.key;
    }
    better = attn_block_scan(better).before;
    equal  = attn_block_scan(equal).before;

    for (int i = run.first; i < run.end; ++i) {
        const uint32_t key     = attn_rank_key(ranks[i]);
        const int      taken   = better + min(equal, cut.ties);
        const bool     is_best = key > cut.key || (key == cut.key && equal < cut.ties);

        order[is_best ? taken : n_best + i - taken] = args.lists.blocks.get(unit, i);

        better += key >  cut.key;
        equal  += key == cut.key;
    }
}
