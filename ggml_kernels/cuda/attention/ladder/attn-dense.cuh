#pragma once

// Attention for many queries, on tensor cores. It needs Ampere.
//
// Between them, the queries of a tile select nearly every row. So each group only sets the bits of its rows,
// and a tile reads all of K and V once and gives no weight to the rest.

#include "attn-bitmap.cuh"
#include "attn-query-tiles.cuh"
#include "ggml-cuda/convert.cuh"

template <int d>
struct attn_dense_layout {
    static constexpr int    warps         = attn_query_tiles::tile_rows/16;
    static constexpr int    rows          = 32; // of K and V in a stage, which is one word of a bitmap
    static constexpr int    stages        = 3;
    static constexpr int    stride        = d + 4; // in pairs: a row of K, its row of V, and padding that spreads rows over the banks
    static constexpr size_t nbytes_shared = stages*rows*stride*sizeof(half2);
};

static constexpr int ATTN_DENSE_SM_BLOCKS = 2;
static constexpr int ATTN_DENSE_MIN_ROWS  = 128; // that pay for a split

#ifdef AMPERE_MMA_AVAILABLE

// The softmax of a warp's 16 queries. A lane holds its part of the rows `quad` and `quad` + 8.
template <int d>
struct attn_dense_state {
    using layout = attn_dense_layout<d>;

    // A logit may exceed the maximum by this much before the results are scaled down. Its weight still fits F16.
    static constexpr float slack = 8.0f;

    attn_mma_a queries[d/16];
    attn_mma_d results[d/8];
    float      maxima[2] = {ATTN_NO_LOGIT, ATTN_NO_LOGIT};
    float      sums[2]   = {}; // over the lane's own columns

    __device__ __forceinline__ attn_dense_state(const attn_rows & q, const char * const (&rows)[2]) {
#pragma unroll
        for (int i = 0; i < d/4; ++i) {
            const int c = i/2*8 + 2*(threadIdx.x % 4);
            queries[i/4].x[i % 4] = __floats2half2_rn(q.value(rows[i % 2], c), q.value(rows[i % 2], c + 1));
        }
    }

    // Multiplies by 16 rows or channels, as ldmatrix gives them.
    static __device__ __forceinline__ void multiply(attn_mma_d * products, const attn_mma_a & a, const attn_mma_a & b) {
        ggml_cuda_mma::mma(products[0], a, attn_mma_b{{b.x[0], b.x[2]}});
        ggml_cuda_mma::mma(products[1], a, attn_mma_b{{b.x[1], b.x[3]}});
    }

    // With a mask, bias_of(own row, row of the stage) reads it.
    template <typename BiasOf>
    __device__ __forceinline__ void add(const half2 * stage, const float scale, const uint32_t (&bitmaps)[2], const bool has_mask, const BiasOf & bias_of) {
        const auto column = [](const int i) { return i/4*8 + 2*(threadIdx.x % 4) + i % 2; };

        attn_mma_d logits[layout::rows/8];
#pragma unroll
        for (int i = 0; i < 2*d/16; ++i) {
            attn_mma_a keys;
            ggml_cuda_mma::load_ldmatrix(keys, stage + i % 2*16*layout::stride + i/2*8, layout::stride);
            multiply(logits + i % 2*2, queries[i/2], keys);
        }

#pragma unroll
        for (int i = 0; i < layout::rows/2; ++i) {
            logits[i/4].x[i % 4] *= scale;
        }
        if (has_mask) {
#pragma unroll
            for (int i = 0; i < layout::rows/2; ++i) {
                logits[i/4].x[i % 4] += bias_of(i/2 % 2, column(i));
            }
        }

        float larger[2] = {maxima[0], maxima[1]};
#pragma unroll
        for (int i = 0; i < layout::rows/2; ++i) {
            float & logit = logits[i/4].x[i % 4];

            logit           = bitmaps[i/2 % 2] >> column(i) & 1 ? logit : -INFINITY;
            larger[i/2 % 2] = fmaxf(larger[i/2 % 2], logit);
        }

        if (ggml_cuda_any(larger[0] > maxima[0] + slack || larger[1] > maxima[1] + slack)) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                larger[r] = fmaxf(larger[r], ggml_cuda_shfl_xor(larger[r], 1));
                larger[r] = fmaxf(larger[r], ggml_cuda_shfl_xor(larger[r], 2));

                const float shrink = expf(maxima[r] - larger[r]);

                maxima[r] = larger[r];
                sums[r]  *= shrink;
#pragma unroll
                for (int i = 0; i < d/4; ++i) {
                    results[i/2].x[2*r + i % 2] *= shrink;
                }
            }
        }

        attn_mma_a weights[2];
#pragma unroll
        for (int i = 0; i < layout::rows/4; ++i) {
            const float a = expf(logits[i/2].x[i % 2*2]     - maxima[i % 2]);
            const float b = expf(logits[i/2].x[i % 2*2 + 1] - maxima[i % 2]);

            sums[i % 2]          += a + b;
            weights[i/4].x[i % 4] = __floats2half2_rn(a, b);
        }

#pragma unroll
        for (int i = 0; i < 2*d/16; ++i) {
            attn_mma_a values;
            ggml_cuda_mma::load_ldmatrix_trans(values, stage + i/(d/16)*16*layout::stride + d/2 + i % (d/16)*8, layout::stride);
            multiply(results + i % (d/16)*2, weights[i/(d/16)], values);
        }
    }

    __device__ __forceinline__ void store(float * partial, const int r) const {
#pragma unroll
        for (int i = 0; i < d/8; ++i) {
            *(float2 *) (partial + 8*i + 2*(threadIdx.x % 4)) = make_float2(results[i].x[2*r], results[i].x[2*r + 1]);
        }
        if (threadIdx.x % 4 == 0) {
            partial[d + ATTN_PARTIAL_MAX] = maxima[r];
            partial[d + ATTN_PARTIAL_SUM] = sums[r];
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE

// A block takes one tile and one split of the rows. Splits take stages in turn, so a causal mask leaves them even. K and V are F16.
template <int d>
__launch_bounds__(attn_dense_layout<d>::warps*WARP_SIZE, ATTN_DENSE_SM_BLOCKS)
static __global__ void attn_dense(const attn_segment args, const attn_query_tiles tiles, const int n_splits) {
#ifdef AMPERE_MMA_AVAILABLE
    using layout = attn_dense_layout<d>;

    extern __shared__ uint4 attn_rings[];

    const int tile  = blockIdx.x/n_splits;
    const int split = blockIdx.x % n_splits;

    const attn_tile_row own[2] = {tiles.row(tile, 16*threadIdx.y + threadIdx.x/4), tiles.row(tile, 16*threadIdx.y + threadIdx.x/4 + 8)};

    const char * keys   = tiles.kv_row(args.k, tile, 0);
    const char * values = tiles.kv_row(args.v, tile, 0);

    const auto stage_at = [&](const int i) { return (half2 *) attn_rings + i % layout::stages*layout::rows*layout::stride; };

    // Eight threads copy a row.
    const auto fill = [&](const int i) {
#pragma unroll
        for (int first = 0; first < layout::rows; first += layout::warps*WARP_SIZE/8) {
            const int r   = first + threadIdx.y*(WARP_SIZE/8) + threadIdx.x/8;
            const int row = (split + i*n_splits)*layout::rows + r;
            const int at  = threadIdx.x % 8*16;

            char *       dst   = (char *) (stage_at(i) + r*layout::stride) + at;
            const char * key   = keys   + min(row, args.n_rows - 1)*args.k.nb1 + at;
            const char * value = values + min(row, args.n_rows - 1)*args.v.nb1 + at;
#pragma unroll
            for (int j = 0; j < 2*d; j += 8*16) {
                ggml_cuda_copy_async(dst + j,       key   + j, row < args.n_rows);
                ggml_cuda_copy_async(dst + j + 2*d, value + j, row < args.n_rows);
            }
        }
        cp_async_commit_group();
    };

    const auto bitmaps_of = [&](const int r, const int word) {
        return own[r].exists && word < args.bitmaps.size ? args.bitmaps.of(tiles.groups, own[r].group)[word] : 0;
    };

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

#pragma unroll
    for (int i = 0; i < layout::stages - 1; ++i) {
        fill(i);
    }
    uint32_t next[2] = {bitmaps_of(0, split), bitmaps_of(1, split)};

    attn_dense_state<d> state(args.q, {own[0].query(args.q, tiles.groups), own[1].query(args.q, tiles.groups)});

    for (int i = 0, word = split; word < args.bitmaps.size; ++i, word += n_splits) {
        const uint32_t bitmaps[2] = {next[0], next[1]};

        next[0] = bitmaps_of(0, word + n_splits);
        next[1] = bitmaps_of(1, word + n_splits);

        cp_async_wait_group<layout::stages - 2>();
        __syncthreads();
        fill(i + layout::stages - 1);

        if (ggml_cuda_any(bitmaps[0] | bitmaps[1])) {
            state.add(stage_at(i), args.scale, bitmaps, args.mask.data, [&](const int r, const int row) {
                return __half2float(((const half *) args.mask.row(own[r].group.i1, 0, own[r].group.i3))[min(word*layout::rows + row, args.n_rows - 1)]);
            });
        }
    }
    cp_async_wait_group<0>();

#pragma unroll
    for (int r = 0; r < 2; ++r) {
        state.sums[r]   += ggml_cuda_shfl_xor(state.sums[r], 1);
        state.sums[r]   += ggml_cuda_shfl_xor(state.sums[r], 2);
        state.maxima[r] += args.bias;
        if (own[r].exists) {
            state.store(args.partials + (own[r].index(tiles.groups)*args.n_partials + args.first_partial + split)*(d + ATTN_PARTIAL_EXTRA), r);
        }
    }
#else
    GGML_UNUSED_VARS(args, tiles, n_splits);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// Whether reading every row once for each tile beats reading n_read rows for each group.
static bool attn_dense_pays(const ggml_backend_cuda_context & ctx, const ggml_tensor * dst, const int64_t n_read) {
    constexpr int min_queries = 32;
    constexpr int row_cost    = 2; // to a tile, against that to a group, on an H100

    const attn_segment segment = attn_segment::of(dst);
    const attn_groups  all     = attn_groups::of(dst->src[GGML_ATTN_SRC_Q], dst->src[GGML_ATTN_SRC_K]);

    if (!attn_mma_fits(attn_device(ctx).cc, segment.k, segment.v) || all.n_queries < min_queries || dst->src[GGML_ATTN_SRC_BLOCKS]) {
        return false;
    }
    return (int64_t) row_cost*attn_query_tiles::of(all).count()*segment.n_rows <= (int64_t) all.count*attn_ceil_div(all.group_size, ATTN_MMA_HEADS)*n_read;
}

// One segment of attn_dense, with its K and V in F16.
struct attn_dense_segment {
    ggml_cuda_pool_alloc<half> copies[2];
    attn_rows                  k, v;

    attn_dense_segment(ggml_backend_cuda_context & ctx, const attn_segment * segment, const attn_groups & all) {
        const auto as_f16 = [&](const attn_rows & x, ggml_cuda_pool_alloc<half> & copy) {
            if (x.type == GGML_TYPE_F16) {
                return x;
            }
            const int    ne3  = x.nb3 == 0 ? 1 : all.count/all.n_head_kv/all.n_queries;
            const size_t size = ggml_type_size(x.type);

            copy.alloc(ctx.pool(), (size_t) x.n*segment->n_rows*all.n_head_kv*ne3);
            ggml_get_to_fp16_nc_cuda(x.type)(x.data, copy.get(), x.n, segment->n_rows, all.n_head_kv, ne3, x.nb1/size, x.nb2/size, x.nb3/size, ctx.stream());

            return attn_rows::contiguous(copy.get(), GGML_TYPE_F16, x.n, segment->n_rows, all.n_head_kv, ne3);
        };
        k = segment ? as_f16(segment->k, copies[0]) : attn_rows{};
        v = segment ? as_f16(segment->v, copies[1]) : attn_rows{};
    }

    void launch(attn_segment args, const attn_query_tiles & tiles, const int n_splits, cudaStream_t stream) const {
        args.k = k;
        args.v = v;

        attn_with_head_size(k.n, [&](auto d) {
            using layout = attn_dense_layout<decltype(d)::value>;

            const auto kernel = attn_dense<decltype(d)::value>;

            ggml_cuda_share_sm(kernel, layout::nbytes_shared);
            ggml_cuda_launch(kernel, {dim3(tiles.count()*n_splits), dim3(WARP_SIZE, layout::warps), layout::nbytes_shared, stream}, args, tiles, n_splits);
        });
    }
};

// The whole op, as one softmax over `exact` and, unless it is nullptr, `pooled`.
// It gives those segments bitmaps, and select(groups) then runs the version with them.
template <typename Select>
static void attn_dense_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst, attn_segment & exact, attn_segment * pooled, const Select & select) {
    const attn_groups all = attn_groups::of(dst->src[GGML_ATTN_SRC_Q], dst->src[GGML_ATTN_SRC_K]);

    const attn_dense_segment of_exact (ctx, &exact, all);
    const attn_dense_segment of_pooled(ctx, pooled, all);

    const int    exact_words    = attn_ceil_div(exact.n_rows, 32);
    const int    pooled_words   = pooled ? attn_ceil_div(pooled->n_rows, 32) : 0;
    const size_t nbytes_bitmaps = (exact_words + pooled_words)*sizeof(uint32_t);

    int wave = 0;
    attn_with_head_size(exact.k.n, [&](auto d) { wave = attn_wave(ctx, attn_dense_layout<decltype(d)::value>::nbytes_shared, ATTN_DENSE_SM_BLOCKS); });

    attn_in_batches(all, nbytes_bitmaps + (pooled ? 2 : 1)*all.group_size*dst->nb[1], [&](const attn_groups & groups) {
        ggml_cuda_pool_alloc<uint32_t> words(ctx.pool(), (size_t) groups.count*(exact_words + pooled_words));
        CUDA_CHECK(cudaMemsetAsync(words.get(), 0, groups.count*nbytes_bitmaps, ctx.stream()));

        exact.bitmaps = {words.get(), exact_words, groups.first};
        if (pooled) {
            pooled->bitmaps = {words.get() + (size_t) groups.count*exact_words, pooled_words, groups.first};
        }
        select(groups);

        const attn_query_tiles tiles = attn_query_tiles::of(groups);

        const auto splits_of = [&](const attn_segment & segment) {
            return std::clamp(wave/tiles.count(), 1, attn_ceil_div(segment.n_rows, ATTN_DENSE_MIN_ROWS));
        };

        exact.grid.groups = groups;
        exact.n_partials  = splits_of(exact) + (pooled ? splits_of(*pooled) : 0);

        ggml_cuda_pool_alloc<float> partials(ctx.pool(), groups.count*exact.partials_size());

        exact.partials = partials.get();
        of_exact.launch(exact, tiles, splits_of(exact), ctx.stream());

        if (pooled) {
            pooled->partials      = exact.partials;
            pooled->n_partials    = exact.n_partials;
            pooled->first_partial = splits_of(exact);
            of_pooled.launch(*pooled, tiles, splits_of(*pooled), ctx.stream());
        }
        attn_merge_cuda(exact, (float *) dst->data, ctx.stream());
    });
}
