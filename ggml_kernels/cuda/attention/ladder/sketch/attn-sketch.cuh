#pragma once

// sketch: the candidates go to partitions round-robin, and each partition selects its own rows.
// So one block of threads ranks a partition, selects and attends, and only its partial result goes through memory.

#include "attn-estimate.cuh"
#include "ggml-cuda/attention/ladder/attn-candidates.cuh"
#include "ggml-cuda/attention/ladder/attn-channels.cuh"
#include "ggml-cuda/attention/ladder/attn-dense.cuh"
#include "ggml-cuda/rows/top-k-block.cuh"

static constexpr int ATTN_PARTITION_ROWS = GGML_ATTN_SKETCH_HAND*GGML_ATTN_SKETCH_BLOCK;
static_assert(ATTN_PARTITION_ROWS == 2*4*ATTN_THREADS && ATTN_SUBWARP_HEADS == 4, "a quad has two blocks, and each of its lanes a head, then four rows");

struct attn_sketch_args : attn_segment {
    attn_candidates lists;
    attn_rows       sketches;
    attn_rows       probes; // the queries that rank
    int             block;
    float           spread;
};

// The selected rows of a partition.
struct attn_partition {
    int      blocks[GGML_ATTN_SKETCH_HAND];
    uint16_t places[ATTN_PARTITION_ROWS]; // GGML_ATTN_SKETCH_BLOCK for each block
};

// The log of the sum of exp over all threads at the same place in their quads. For the whole block.
static __device__ __forceinline__ float attn_partition_log_sum_exp(const attn_estimates & logits) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    __shared__ attn_softmax of_warps[ATTN_THREADS/warp_size][4];

    attn_softmax all = attn_softmax::empty();
#pragma unroll
    for (int i = 0; i < 2*GGML_ATTN_SKETCH_BLOCK; ++i) {
        all.maximum = fmaxf(all.maximum, logits[i % 2][i/2]);
    }
#pragma unroll
    for (int offset = 4; offset < warp_size; offset *= 2) {
        all.maximum = fmaxf(all.maximum, ggml_cuda_shfl_xor(all.maximum, offset));
    }
#pragma unroll
    for (int i = 0; i < 2*GGML_ATTN_SKETCH_BLOCK; ++i) {
        all.sum += expf(logits[i % 2][i/2] - all.maximum);
    }
#pragma unroll
    for (int offset = 4; offset < warp_size; offset *= 2) {
        all.sum += ggml_cuda_shfl_xor(all.sum, offset);
    }
    if (threadIdx.x % warp_size < 4) {
        of_warps[threadIdx.x/warp_size][threadIdx.x % 4] = all;
    }
    __syncthreads();

    all = of_warps[0][threadIdx.x % 4];
#pragma unroll
    for (int warp = 1; warp < ATTN_THREADS/warp_size; ++warp) {
        all.join(of_warps[warp][threadIdx.x % 4]);
    }
    return all.maximum + logf(all.sum);
}

// Fills in one partition of a group, and returns how many rows it selected. For the whole block.
template <int head_size>
static __device__ __forceinline__ int attn_partition_select(
        attn_partition & partition, const attn_sketch_args & args, const attn_group & group, const int index) {
    __shared__ top_k_shared shared;

    const int n            = args.lists.blocks.length(group);
    const int n_partitions = (n + GGML_ATTN_SKETCH_HAND - 1)/GGML_ATTN_SKETCH_HAND;
    if (index >= n_partitions) {
        return 0;
    }

    const top_k_tile<2> tile(0, /*whole_warps =*/ true);

    int          n_rows[2]; // of the thread's blocks
    const char * sketches[2];
#pragma unroll
    for (int b = 0; b < 2; ++b) {
        const int slot      = tile(b)/GGML_ATTN_SKETCH_BLOCK;
        const int candidate = index + slot*n_partitions;
        const int block     = args.lists.blocks.get(group, candidate < n ? candidate : index);

        n_rows[b]   = candidate < n ? args.block : 0;
        sketches[b] = args.sketches.row(block, group.i2, group.i3);
        if (threadIdx.x % 4 == 0) {
            partition.blocks[slot] = block;
        }

        // The registers hold only a part of the sketches at a time.
        for (int i = 128*(threadIdx.x % 4); i < args.sketches.n*(int) sizeof(half); i += 4*128) {
            ggml_cuda_prefetch_l2(sketches[b] + i);
        }
    }

    // The partitions share the budget by their sizes.
    const int64_t budget      = args.lists.budget(group, n)*args.block;
    const auto    rows_before = [&](const int i) { return (int) (budget*(i*(n/n_partitions) + min(i, n % n_partitions))/n); };

    const int n_best = rows_before(index + 1) - rows_before(index);
    if (n_best == 0) {
        return 0;
    }
    shared.init();

    float ranks[2][4];
#pragma unroll
    for (int i = 0; i < 2*4; ++i) {
        ranks[i/4][i % 4] = -INFINITY;
    }

    const int group_size = args.grid.groups.group_size;
    for (int first_head = 0; first_head < group_size; first_head += ATTN_SUBWARP_HEADS) {
        const attn_share          share   = {group, first_head, min(ATTN_SUBWARP_HEADS, group_size - first_head), 0, 1};
        const attn_staged_query * queries = attn_stage_queries(args.probes, share, group_size, args.q.n);

        attn_estimates logits;
        if constexpr (head_size > 0) {
            attn_estimate_mma<head_size>(logits, queries, sketches, args.scale, args.spread);
        } else {
            attn_estimate(logits, queries, sketches, args.q.n, args.scale, args.spread);
        }
#pragma unroll
        for (int i = 0; i < 2*GGML_ATTN_SKETCH_BLOCK; ++i) {
            logits[i % 2][i/2] = i/2 < n_rows[i % 2] ? logits[i % 2][i/2] : -INFINITY;
        }
        const float total = attn_partition_log_sum_exp(logits);

        // A head that does not exist counts for nothing, and fmaxf drops a NaN.
        const int   place = threadIdx.x % 4;
        const float shift = place < share.n_heads ? total : INFINITY;
#pragma unroll
        for (int i = 0; i < 2*4; ++i) {
            const auto of_lane = [&](const int lane) { return logits[i/4][4*lane + i % 4] - shift; };

            // Each exchange halves what a lane holds.
            const auto exchange = [&](const float low, const float high, const int bit) {
                return fmaxf(place & bit ? high : low, ggml_cuda_shfl_xor(place & bit ? low : high, bit));
            };
            ranks[i/4][i % 4] = fmaxf(ranks[i/4][i % 4], exchange(exchange(of_lane(0), of_lane(1), 1), exchange(of_lane(2), of_lane(3), 1), 2));
        }
    }

    top_k_select<2, /*resident =*/ true, float4>(shared, ATTN_PARTITION_ROWS, n_best,
        [&](float4 (&values)[2], const top_k_tile<2> &) {
#pragma unroll
            for (int b = 0; b < 2; ++b) {
                const auto rank = [&](const int j) { return (int) threadIdx.x % 4*4 + j < n_rows[b] ? ranks[b][j] : rank_padding(); };
                values[b] = make_float4(rank(0), rank(1), rank(2), rank(3));
            }
        },
        [&](const int slot, uint32_t, const uint32_t place) { partition.places[slot] = place; });
    return n_best;
}

// The first partial results of a group are the splits of the rows that are exact in any case, and the others its partitions.
template <typename Engine>
__launch_bounds__(ATTN_THREADS, ATTN_SM_BLOCKS)
static __global__ void attn_sketch(const attn_sketch_args args) {
    __shared__ attn_partition partition;

    const attn_group group        = args.grid.groups[blockIdx.x % args.grid.groups.count];
    const int        index        = blockIdx.x/args.grid.groups.count;
    const bool       is_partition = index >= args.grid.n_splits;

    // The lists are read in three steps, each of which waits for the last, and the layer before has pushed them out of L2.
    args.lists.blocks.prefetch(group, index, args.n_partials);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int n_entries = is_partition ?
        attn_partition_select<Engine::head_size>(partition, args, group, index - args.grid.n_splits) : args.lists.rows.length(group);

    const int group_size = args.grid.groups.group_size;
    for (int first_head = 0; first_head < group_size; first_head += Engine::heads) {
        const attn_share share = {group, first_head, min(+Engine::heads, group_size - first_head),
                                  is_partition ? 0 : index, is_partition ? 1 : args.grid.n_splits};

        Engine::attend(args, share, index, n_entries, [&](const int t) {
            if (!is_partition) {
                return args.entry(group, args.lists.rows.get(group, t));
            }
            return attn_entry{partition.blocks[partition.places[t]/GGML_ATTN_SKETCH_BLOCK]*args.block + partition.places[t] % GGML_ATTN_SKETCH_BLOCK, 0.0f};
        });
    }
}

static void attn_sketch_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * q = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];

    const ggml_attn_params p   = attn_params(dst);
    const attn_groups      all = attn_groups::of(q, k);

    ggml_cuda_pool_alloc<float> reduced;

    attn_sketch_args args = {attn_segment::of(dst), attn_candidates::of(dst), attn_rows::of(dst->src[GGML_ATTN_SRC_SUMMARIES]), {}, p.block, p.spread};
    args.probes = p.n_channels < k->ne[0] ? attn_channels_cuda(ctx, q, p.n_channels, reduced) : args.q;

    // Lists of rows are mostly padding.
    args.grid          = attn_grid::of(attn_attend_wave(ctx, all, args.k, args.v), all, all.group_size, args.lists.rows.size/4);
    args.grid.n_splits = args.lists.rows.size > 0 ? args.grid.n_splits : 0;

    const int  n_parts = args.grid.n_splits + attn_ceil_div(args.lists.blocks.size, GGML_ATTN_SKETCH_HAND);
    const bool dense   = attn_dense_pays(ctx, dst, (int64_t) args.lists.limit*p.block);

    // The scratch of one group.
    args.n_partials = n_parts;
    const size_t n_floats = dense ? 0 : args.partials_size();
    const size_t n_words  = n_floats + args.lists.scratch_size(dst);

    const auto run = [&](const attn_groups & groups) {
        ggml_cuda_pool_alloc<float> scratch(ctx.pool(), std::max<size_t>(groups.count*n_words, 1));

        args.grid.groups = groups;
        args.n_partials  = n_parts;
        args.partials    = scratch.get();
        args.lists.build(dst, groups, (int32_t *) scratch.get() + groups.count*n_floats, ctx.stream());

        const auto launch = [&](auto engine) { engine.launch(attn_sketch<decltype(engine)>, groups.count*n_parts, ctx.stream(), args); };

        if (dense) {
            return attn_with_head_size(args.k.n, [&](auto d) { launch(attn_bitmap_engine<decltype(d)::value>()); });
        }
        attn_with_engine(ctx, groups, args.k, args.v, launch);
        attn_merge_cuda(args, (float *) dst->data, ctx.stream());
    };
    const auto run_all = [&](const attn_groups & groups) { attn_in_batches(groups, n_words*sizeof(float), run); };

    if (dense) {
        attn_dense_cuda(ctx, dst, args, nullptr, run_all);
    } else {
        run_all(all);
    }
}
