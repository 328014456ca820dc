#pragma once

// The steps of refine that one block takes for a unit: listing the candidates of a mask, and selecting among the candidates.

#include "attn-terms.cuh"

static constexpr int ATTN_DIGIT_BITS  = 8;
static constexpr int ATTN_BINS        = 1 << ATTN_DIGIT_BITS; // and the fewest threads, since each bin has one
static constexpr int ATTN_MAX_THREADS = 1024;

struct attn_scan {
    int before;
    int total;
};

// The sums of x over the earlier threads of the block, and over all. It is also a barrier.
static __device__ __forceinline__ attn_scan attn_block_scan(const int x) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    __shared__ int of_warps[ATTN_MAX_THREADS/warp_size];

    const int warp      = threadIdx.x/warp_size;
    const int lane      = threadIdx.x % warp_size;
    const int inclusive = warp_prefix_inclusive_sum<int, warp_size>(x);

    if (lane == warp_size - 1) {
        of_warps[warp] = inclusive;
    }
    __syncthreads();
    const int of_warp = lane < (int) blockDim.x/warp_size ? of_warps[lane] : 0;
    __syncthreads();

    const int earlier = warp_reduce_sum<warp_size>(lane < warp ? of_warp : 0);
    return {earlier + inclusive - x, warp_reduce_sum<warp_size>(of_warp)};
}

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

// A thread's consecutive share of n things, so that one scan puts what the threads emit in order.
struct attn_run {
    int first;
    int end;

    __device__ __forceinline__ explicit attn_run(const int n) {
        const int length = (n + blockDim.x - 1)/blockDim.x;

        first = min((int) threadIdx.x*length, n);
        end   = min(first + length, n);
    }
};

struct attn_plan_args {
    attn_units units;
    attn_rows  mask;
    int        block;
    int        window;
    int32_t *  rows;   // [unit][mask.n]
    int32_t *  blocks; // [unit][mask.n/block]
};

// Makes of a row of the mask the lists that a KV cache would give.
__launch_bounds__(ATTN_MAX_THREADS)
static __global__ void attn_plan(const attn_plan_args args) {
    const attn_unit unit     = args.units[blockIdx.x];
    const int       n        = args.mask.n;
    const int       n_blocks = n/args.block;
    const attn_run  run(n_blocks);

    const half * mask   = (const half *) args.mask.row(unit.i1, 0, unit.i3);
    int32_t *    rows   = args.rows   + (int64_t) unit.index*n;
    int32_t *    blocks = args.blocks + (int64_t) unit.index*n_blocks;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const auto is_visible = [&](const int i) { return __half2float(mask[i]) != -INFINITY; };

    int count = 0;
    for (int i = run.first*args.block; i < run.end*args.block; ++i) {
        count += is_visible(i);
    }
    const attn_scan visible = attn_block_scan(count);

    // A candidate is all zeros, with a visible row before it and a window's worth after it.
    const auto for_each_block = [&](const auto & f) {
        for (int b = run.first, before = visible.before; b < run.end; ++b) {
            bool is_candidate = before > 0 && visible.total - before - args.block >= args.window;
            for (int i = b*args.block; i < (b + 1)*args.block; ++i) {
                is_candidate &= __half2float(mask[i]) == 0.0f;
                before       += is_visible(i);
            }
            f(b, is_candidate);
        }
    };

    count = 0;
    for_each_block([&](int, const bool is_candidate) { count += is_candidate; });
    const attn_scan candidates = attn_block_scan(count);

    int next_block = candidates.before;
    int next_row   = visible.before - candidates.before*args.block;
    for_each_block([&](const int b, const bool is_candidate) {
        if (is_candidate) {
            blocks[next_block++] = b;
            return;
        }
        for (int i = b*args.block; i < (b + 1)*args.block; ++i) {
            if (is_visible(i)) {
                rows[next_row++] = i;
            }
        }
    });

    for (int i = candidates.total + threadIdx.x; i < n_blocks; i += blockDim.x) {
        blocks[i] = -1;
    }
    for (int i = visible.total - candidates.total*args.block + threadIdx.x; i < n; i += blockDim.x) {
        rows[i] = -1;
    }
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
    attn_lists      rows;
    attn_lists      blocks;
    const int32_t * budgets; // of each slice, or nullptr
    int             limit;   // of a budget
    float *         scores;  // [unit][head][blocks.size]; the ranks take the place of the first head's
    int32_t *       order;   // [unit][blocks.size]: the selected blocks, then the others, each in the order of the list
    attn_counts *   counts;
};

static __device__ __forceinline__ int attn_list_length(const attn_lists & lists, const attn_unit & unit) {
    int count = 0;
    for (int i = threadIdx.x; i < lists.size; i += blockDim.x) {
        count += lists.get(unit, i) >= 0;
    }
    return attn_block_scan(count).total;
}

__launch_bounds__(ATTN_MAX_THREADS)
static __global__ void attn_select(const attn_select_args args) {
    const attn_unit unit  = args.units[blockIdx.x];
    int32_t *       order = args.order + (int64_t) unit.index*args.blocks.size;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int n_rows = attn_list_length(args.rows,   unit);
    const int n      = attn_list_length(args.blocks, unit);
    const int n_best = max(0, min(min(n, args.limit), args.budgets ? args.budgets[unit.i3] : INT_MAX));

    if (threadIdx.x == 0) {
        args.counts[unit.index] = {n_rows, n_best, n};
    }

    if (n_best == 0 || n_best == n) {
        for (int i = threadIdx.x; i < n; i += blockDim.x) {
            order[i] = args.blocks.get(unit, i);
        }
        return;
    }

    float * ranks = args.scores + (int64_t) unit.index*args.units.n_group*args.blocks.size;

    for (int h = 0; h < args.units.n_group; ++h) {
        const float * scores = ranks + (int64_t) h*args.blocks.size;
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

        order[is_best ? taken : n_best + i - taken] = args.blocks.get(unit, i);

        better += key >  cut.key;
        equal  += key == cut.key;
    }
}

// The shape of both launches, for lists of up to n_blocks candidates.
static ggml_cuda_kernel_launch_params attn_select_launch(const attn_units & units, const int n_blocks, cudaStream_t stream) {
    return {dim3(units.count), dim3(std::clamp(GGML_PAD(n_blocks/4, ATTN_BINS), ATTN_BINS, ATTN_MAX_THREADS)), 0, stream};
}
