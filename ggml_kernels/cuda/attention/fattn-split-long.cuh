#pragma once

// Exact attention over a long cache. The rows are split over all SMs, and the last of a head's blocks to finish merges their
// partial results, always in the same order. No block waits for another, so they need not be resident together.

#include "fattn-split-args.cuh"
#include "ggml-cuda/device/counters.cuh"

// The tree in which the splits of a tile of query heads are merged.
struct fattn_merge {
    float4 *   partials; // for each tile, room for 2*n_splits nodes, level after level
    unsigned * counters; // one for each block. They are zero between launches
    int        fan_in;
};

#ifdef AMPERE_MMA_AVAILABLE

// Merges n_parts parts of each head, which lie as [part][head], into the result, or else into one part for each head.
template <int d, typename Part>
static __device__ __forceinline__ void fattn_merge_parts(
        const fattn_args & args, const attn_share & share, const Part * parts, const int n_parts, Part * merged) {
    const int group_size = args.attend.grid.groups.group_size;

#pragma unroll 1
    for (int i = threadIdx.x; i < share.n_heads*(d/4); i += blockDim.x) {
        const int   h    = i/(d/4);
        const int   c    = i % (d/4);
        const float sink = merged ? -INFINITY : args.sink(share.group.i2*group_size + share.first_head + h);

        float maximum = sink;
#pragma unroll 4
        for (int p = 0; p < n_parts; ++p) {
            maximum = fmaxf(maximum, parts[p*share.n_heads + h].maximum);
        }

        float  sum    = expf(sink - maximum);
        float4 result = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
#pragma unroll 4
        for (int p = 0; p < n_parts; ++p) {
            const Part & part   = parts[p*share.n_heads + h];
            const float  weight = expf(part.maximum - maximum);
            const float4 x      = ((const float4 *) part.results)[c];

            sum   += weight*part.sum;
            result = make_float4(result.x + weight*x.x, result.y + weight*x.y, result.z + weight*x.z, result.w + weight*x.w);
        }

        if (merged) {
            ((float4 *) merged[h].results)[c] = result;
            if (c == 0) {
                ((float4 *) &merged[h])[d/4] = make_float4(maximum, sum, 0.0f, 0.0f);
            }
        } else {
            const float   scale = fattn_normalizer(sum);
            const int64_t head  = (int64_t) share.group.index*group_size + share.first_head + h;

            ((float4 *) args.dst)[head*(d/4) + c] = make_float4(scale*result.x, scale*result.y, scale*result.z, scale*result.w);
        }
    }
}

#endif // AMPERE_MMA_AVAILABLE

template <ggml_type type, int d>
__launch_bounds__(FATTN_LONG_MAX_WARPS*WARP_SIZE, 1)
static __global__ void fattn_split_long(const fattn_args args, const fattn_merge merge) {
#ifdef AMPERE_MMA_AVAILABLE
    using engine = attn_mma_engine<type, d>;
    using part   = typename engine::part;

    ggml_cuda_pdl_lc();

    const attn_attend_args & attend = args.attend;

    const attn_share share   = attend.grid.share();
    const int        n_warps = blockDim.x/WARP_SIZE;
    const int        lane    = threadIdx.x % WARP_SIZE;

    // Half of the lanes fetch the keys of the stages that will fill the ring, and half the values.
#pragma unroll 1
    for (int s = 0; s < engine::stages; ++s) {
        const int column = engine::first_entry(share, n_warps) + s*engine::stage_step(share, n_warps) + lane % engine::rows;

        if (const int row = args.guess_row(share.group, column); row >= 0) {
            const char * key   = attend.k.row(row, share.group.i2, share.group.i3);
            const char * value = attend.v.row(row, share.group.i2, share.group.i3);

            args.prefetch(lane < engine::rows ? key : value, engine::nbytes_row);
        }
    }
    if (args.sinks) {
        ggml_cuda_prefetch_l2(args.sinks + share.group.i2*attend.grid.groups.group_size + share.first_head);
    }

    ggml_cuda_pdl_sync();

    part * parts = engine::template accumulate</*is_aligned_f32 =*/ true>(attend, share, n_warps, args.n_columns,
        [&](const int i) { return args.column(share.group, i); }, [&](const float product) { return args.cap(product); });

    const int tile = share.group.index*attend.grid.n_tiles + share.first_head/engine::heads;

    part *     level    = (part *) merge.partials + (int64_t) tile*2*share.n_splits*min(attend.grid.groups.group_size, ATTN_MMA_HEADS);
    unsigned * counters = merge.counters + tile*share.n_splits;

    // The block holds the parts of node `node`, one of n_nodes on its level of the tree.
#pragma unroll 1
    for (int n_parts = n_warps, node = share.split, n_nodes = share.n_splits;;) {
        __syncthreads();
        fattn_merge_parts<d>(args, share, parts, n_parts, n_nodes > 1 ? level + node*share.n_heads : nullptr);
        if (n_nodes == 1) {
            return;
        }

        node   /= merge.fan_in;
        n_parts = min(merge.fan_in, n_nodes - node*merge.fan_in);
        if (!ggml_cuda_block_arrives_last(counters + node, n_parts)) {
            return;
        }

        // These copies bypass L1, and are all in flight at once.
        const char * siblings = (const char *) (level + node*merge.fan_in*share.n_heads);
#pragma unroll 2
        for (int i = 16*threadIdx.x; i < n_parts*share.n_heads*(int) sizeof(part); i += 16*blockDim.x) {
            ggml_cuda_copy_async((char *) parts + i, siblings + i);
        }
        cp_async_commit_group();

        level    += n_nodes*share.n_heads;
        n_nodes   = (n_nodes + merge.fan_in - 1)/merge.fan_in;
        counters += n_nodes;

        cp_async_wait_group<0>();
    }
#else
    GGML_UNUSED_VARS(args, merge);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

template <ggml_type type, int d>
struct fattn_long_shape {
    using engine = attn_mma_engine<type, d>;

    attn_grid grid;
    int       n_warps;
    int       max_warps; // that an SM has room for
    int       fan_in;

    // nbytes_sm is the most shared memory that a block may have.
    static fattn_long_shape of(const fattn_args & args, const int n_sm, const size_t nbytes_sm) {
        const attn_groups & groups  = args.attend.grid.groups;
        const int           n_tiles = groups.count*attn_ceil_div(groups.group_size, engine::heads);

        const int max_warps  = std::min<int>(FATTN_LONG_MAX_WARPS, nbytes_sm/engine::nbytes_ring);
        const int half_warps = std::clamp<int>(attn_shared_per_block(nbytes_sm, 2)/engine::nbytes_ring, FATTN_LONG_MIN_WARPS, FATTN_LONG_HALF_SM_WARPS);

        // So many tiles would fill the SMs unevenly with one block each.
        if (4*n_tiles > n_sm && 2*half_warps <= max_warps) {
            return of(args, half_warps, max_warps, 2*n_sm/n_tiles);
        }
        const int64_t n_values = (int64_t) args.n_columns*d*n_tiles/n_sm;
        const bool    whole_sm = type == GGML_TYPE_F16 ? d < 256 && n_values >= FATTN_LONG_WHOLE_SM_F16 : n_values >= FATTN_LONG_WHOLE_SM_Q8_0;

        return of(args, whole_sm ? max_warps : half_warps, max_warps, n_sm/n_tiles);
    }

    static fattn_long_shape of(const fattn_args & args, const int n_warps, const int max_warps, const int max_splits) {
        const attn_groups & groups = args.attend.grid.groups;

        // A merge takes its parts into the memory of the rings.
        const int max_fan_in = n_warps*engine::nbytes_ring/nbytes_node(groups);

        const int n_splits = args.n_columns <= FATTN_LONG_MAX_UNSPLIT_ROWS ? 1 :
            std::max(1, std::min(max_splits, attn_ceil_div(args.n_columns, n_warps*engine::rows)));

        const int fan_in = n_splits <= max_fan_in ? n_splits : std::min(max_fan_in, (int) ceilf(sqrtf(n_splits)));

        return {{groups, engine::heads, attn_ceil_div(groups.group_size, engine::heads), n_splits}, n_warps, max_warps, fan_in};
    }

    static size_t nbytes_node(const attn_groups & groups) {
        return std::min(groups.group_size, ATTN_MMA_HEADS)*sizeof(typename engine::part);
    }

    size_t nbytes_partials() const {
        return grid.n_splits > 1 ? 2*grid.blocks()*nbytes_node(grid.groups) : 0;
    }

    void launch(fattn_args args, float4 * partials, unsigned * counters, cudaStream_t stream) const {
        const auto kernel = fattn_split_long<type, d>;

        args.attend.grid = grid;

        ggml_cuda_share_sm(kernel, max_warps*engine::nbytes_ring);
        ggml_cuda_kernel_launch(kernel, {dim3(grid.blocks()), dim3(n_warps*WARP_SIZE), n_warps*engine::nbytes_ring, stream},
            args, fattn_merge{partials, counters, fan_in});
    }
};
