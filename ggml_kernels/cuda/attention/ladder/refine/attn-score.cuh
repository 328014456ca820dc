#pragma once

// The scores of refine: for each query head, an estimate of the best logit in each block.

#include "ggml-cuda/attention/attn-mma.cuh"
#include "ggml-cuda/attention/ladder/attn-op.cuh"
#include "ggml-cuda/attention/ladder/attn-query-tiles.cuh"
#include "ggml-cuda/attention/ladder/attn-subwarp.cuh"

struct attn_score_args {
    attn_grid  grid;
    attn_rows  q, means, deviations;
    attn_lists blocks;
    float      scale;
    float      spread;
    float *    scores; // [group][head][stride]
    int        stride; // blocks.size, padded to a multiple of 4
};

template <ggml_type type, int heads>
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_score(const attn_score_args args) {
    const attn_share          share = args.grid.share();
    const attn_subwarp<heads> subwarp(share, args.q.n);

    float * scores = args.scores + ((int64_t) share.group.index*args.grid.groups.group_size + share.first_head)*args.stride;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float queries[heads][ATTN_VEC];
    subwarp.load_queries(queries, args.q, args.grid.groups.group_size);

    for (int start = subwarp.first_row; args.blocks.get(share.group, start) >= 0; start += subwarp.row_step) {
        const int first = start + subwarp.index*ATTN_SUBWARP_ROWS;

        attn_vec<type> means[ATTN_SUBWARP_ROWS];
        attn_vec<type> deviations[ATTN_SUBWARP_ROWS];
#pragma unroll
        for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
            const int block = args.blocks.get(share.group, first + r);

            means[r]      = subwarp.template load<type>(args.means,      block);
            deviations[r] = subwarp.template load<type>(args.deviations, block);
        }

        float sums[ATTN_SUBWARP_ROWS][heads] = {};
#pragma unroll
        for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
            float mean[ATTN_VEC];
            float deviation[ATTN_VEC];
            means[r].unpack(mean);
            deviations[r].unpack(deviation);
#pragma unroll
            for (int i = 0; i < heads*ATTN_VEC; ++i) {
                const int h = i/ATTN_VEC;
                const int c = i % ATTN_VEC;

                sums[r][h] += queries[h][c]*mean[c];
                sums[r][h] += fabsf(queries[h][c])*(args.spread*deviation[c]);
            }
        }
        subwarp.sum(sums);

#pragma unroll
        for (int i = 0; i < ATTN_SUBWARP_ROWS*heads; ++i) {
            const int r = i/heads;
            const int h = i % heads;

            if (subwarp.lane == 0 && h < share.n_heads && first + r < args.blocks.size) {
                scores[(int64_t) h*args.stride + first + r] = args.scale*sums[r][h];
            }
        }
    }
}

static void attn_score_cuda(const attn_score_args & args, cudaStream_t stream) {
    attn_with_subwarp(args.means.type, args.grid.groups, [&](auto type, auto heads) {
        ggml_cuda_launch(attn_score<decltype(type)::value, decltype(heads)::value>, {dim3(args.grid.blocks()), dim3(ATTN_THREADS), 0, stream}, args);
    });
}

// Of a warp, in the kernel for many queries. A block has two warps each way.
static constexpr int ATTN_SCORE_QUERIES = attn_query_tiles::tile_rows/2;
static constexpr int ATTN_SCORE_BLOCKS  = 64;

#ifdef AMPERE_MMA_AVAILABLE

// A vector as two F16 terms, whose sum keeps 22 bits of it.
struct attn_split_vec {
    half2 entries[2][ATTN_PAIRS];

    // With `magnitudes`, of their absolute values times `factor`.
    template <ggml_type type>
    __device__ __forceinline__ void set(const attn_vec<type> & vec, const bool magnitudes = false, const float factor = 1.0f) {
        float x[ATTN_VEC];
        vec.unpack(x);
#pragma unroll
        for (int c = 0; c < ATTN_VEC; ++c) {
            x[c] = magnitudes ? factor*fabsf(x[c]) : x[c];
        }
#pragma unroll
        for (int i = 0; i < 2*ATTN_PAIRS; ++i) {
            entries[i % 2][i/2] = attn_split_pair(x[i/2*2], x[i/2*2 + 1], i % 2);
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE

// For many queries, on tensor cores: the scores of all blocks, candidates or not. q is F32.
// The order of the channels in a product is free, so each lane loads its operands as whole vectors, with no shared memory.
template <ggml_type type>
__launch_bounds__(ATTN_THREADS, 2)
static __global__ void attn_score_dense(const attn_score_args args, const attn_query_tiles tiles, const int n_columns) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int n_rows = ATTN_SCORE_QUERIES/8; // of a lane
    constexpr int n_keys = ATTN_SCORE_BLOCKS/8;

    const int warp  = threadIdx.x/WARP_SIZE;
    const int quad  = threadIdx.x % WARP_SIZE/4;
    const int place = threadIdx.x % 4;
    const int tile  = blockIdx.x/n_columns;
    const int first = (blockIdx.x % n_columns*2 + warp % 2)*ATTN_SCORE_BLOCKS;

    const char * queries[n_rows];
    float *      scores[n_rows];
#pragma unroll
    for (int r = 0; r < n_rows; ++r) {
        const attn_tile_row row = tiles.row(tile, warp/2*ATTN_SCORE_QUERIES + 8*r + quad);

        queries[r] = row.query(args.q, tiles.groups);
        scores[r]  = row.exists ? args.scores + row.index(tiles.groups)*args.stride : nullptr;
    }

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    attn_mma_d sums[n_rows/2][n_keys];

    const auto add = [&](const attn_rows & x, const bool of_deviations) {
        // In this order of the columns, a lane ends with four adjacent scores in each two products.
        const char * keys[n_keys];
#pragma unroll
        for (int j = 0; j < n_keys; ++j) {
            keys[j] = tiles.kv_row(x, tile, min(first + j/2*16 + quad/2*4 + j % 2*2 + quad % 2, args.blocks.size - 1));
        }

        for (int i = place; i < x.n/ATTN_VEC; i += 4) {
            attn_vec<GGML_TYPE_F32> query_vecs[n_rows];
            attn_vec<type>          key_vecs[n_keys];
#pragma unroll
            for (int r = 0; r < n_rows; ++r) {
                query_vecs[r].load(queries[r], i);
            }
#pragma unroll
            for (int j = 0; j < n_keys; ++j) {
                key_vecs[j].load(keys[j], i);
            }

            attn_split_vec q[n_rows];
#pragma unroll
            for (int r = 0; r < n_rows; ++r) {
                q[r].set(query_vecs[r], of_deviations, args.spread);
            }
#pragma unroll
            for (int j = 0; j < n_keys; ++j) {
                attn_split_vec k;
                if constexpr (type == GGML_TYPE_F16) {
                    attn_pairs(k.entries[0], key_vecs[j]);
                } else {
                    k.set(key_vecs[j]);
                }

                // The product of the two small terms is left out, and F16 keys have none.
#pragma unroll
                for (int t = 0; t < (type == GGML_TYPE_F16 ? 2 : 3); ++t) {
#pragma unroll
                    for (int m = 0; m < n_rows; ++m) {
                        const half2 * low  = q[m/2*2].entries[t % 2]     + m % 2*2;
                        const half2 * high = q[m/2*2 + 1].entries[t % 2] + m % 2*2;
                        const half2 * key  = k.entries[t/2]              + m % 2*2;

                        ggml_cuda_mma::mma(sums[m/2][j], attn_mma_a{{low[0], high[0], low[1], high[1]}}, attn_mma_b{{key[0], key[1]}});
                    }
                }
            }
        }
    };
    add(args.means,      false);
    add(args.deviations, true);

#pragma unroll
    for (int i = 0; i < n_rows*n_keys/2; ++i) {
        const int r     = i % n_rows;
        const int j     = i/n_rows*2;
        const int block = first + 8*j + 4*place;

        const auto score = [&](const int c) { return args.scale*sums[r/2][j + c/2].x[r % 2*2 + c % 2]; };

        if (scores[r] && block < args.stride) {
            *(float4 *) (scores[r] + block) = make_float4(score(0), score(1), score(2), score(3));
        }
    }
#else
    GGML_UNUSED_VARS(args, tiles, n_columns);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

static void attn_score_dense_cuda(const attn_score_args & args, cudaStream_t stream) {
    const attn_query_tiles tiles     = attn_query_tiles::of(args.grid.groups);
    const int              n_columns = attn_ceil_div(args.blocks.size, 2*ATTN_SCORE_BLOCKS);

    attn_with_type(args.means.type, [&](auto type) {
        ggml_cuda_launch(attn_score_dense<decltype(type)::value>, {dim3(tiles.count()*n_columns), dim3(ATTN_THREADS), 0, stream}, args, tiles, n_columns);
    });
}
