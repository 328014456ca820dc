#pragma once

// The lists of a group: its candidate blocks, and the rows that are exact in any case.

#include "attn-op.cuh"

// Of the kernels that have one block for each group.
static constexpr int ATTN_MIN_THREADS = 256;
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

struct attn_list_candidates_args {
    attn_groups groups;
    attn_rows   mask;
    int         block;
    int         window;
    int32_t *   rows;   // [group][mask.n]
    int32_t *   blocks; // [group][mask.n/block]
};

// Makes of a row of the mask the lists that a KV cache would give.
__launch_bounds__(ATTN_MAX_THREADS)
static __global__ void attn_list_candidates(const attn_list_candidates_args args) {
    const attn_group group    = args.groups[blockIdx.x];
    const int        n        = args.mask.n;
    const int        n_blocks = n/args.block;
    const attn_run   run(n_blocks);

    const half * mask   = (const half *) args.mask.row(group.i1, 0, group.i3);
    int32_t *    rows   = args.rows   + (int64_t) group.index*n;
    int32_t *    blocks = args.blocks + (int64_t) group.index*n_blocks;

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

// The op's own lists, or those of its mask, or else all blocks.
struct attn_candidates {
    attn_lists      rows;
    attn_lists      blocks;
    const int32_t * budgets; // of each slice, or nullptr
    int             limit;   // of a budget, in blocks

    static attn_candidates of(const ggml_tensor * dst) {
        const ggml_attn_params p = attn_params(dst);
        const int              n = dst->src[GGML_ATTN_SRC_K]->ne[1];

        const auto lists_of = [&](const ggml_attn_src src, const int size) {
            const ggml_tensor * t = dst->src[src];
            return t ? attn_lists{(const int32_t *) t->data, (int) t->ne[0], false} : attn_lists{nullptr, size, true};
        };
        const attn_lists blocks = lists_of(GGML_ATTN_SRC_BLOCKS, n/p.block);

        return {lists_of(GGML_ATTN_SRC_ROWS, dst->src[GGML_ATTN_SRC_MASK] ? n : 0), blocks, lists_of(GGML_ATTN_SRC_BUDGETS, 0).data,
                std::min(p.n_rows/p.block, blocks.size)};
    }

    // The indices of scratch that a group takes.
    size_t scratch_size(const ggml_tensor * dst) const {
        return dst->src[GGML_ATTN_SRC_MASK] ? (size_t) rows.size + blocks.size : 0;
    }

    // If the op has a mask, makes the lists of these groups.
    void build(const ggml_tensor * dst, const attn_groups & groups, int32_t * scratch, cudaStream_t stream) {
        if (const ggml_tensor * mask = dst->src[GGML_ATTN_SRC_MASK]) {
            const ggml_attn_params          p    = attn_params(dst);
            const attn_list_candidates_args args = {groups, attn_rows::of(mask), p.block, p.window, scratch, scratch + (size_t) groups.count*rows.size};

            const int threads = std::clamp(GGML_PAD(blocks.size/4, ATTN_MIN_THREADS), ATTN_MIN_THREADS, ATTN_MAX_THREADS);

            ggml_cuda_launch(attn_list_candidates, {dim3(groups.count), dim3(threads), 0, stream}, args);
            rows.data   = args.rows;
            blocks.data = args.blocks;
        }
    }

    // How many of a group's n candidates it may select.
    __device__ __forceinline__ int budget(const attn_group & group, const int n) const {
        return max(0, min(min(n, limit), budgets ? budgets[group.i3] : INT_MAX));
    }
};
