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
    float *    scores; // [unit][head][stride]
    int        stride; // blocks.size, padded to a multiple of 4
};

template <ggml_type type, int heads>
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_score(const attn_score_args args) {
    const attn_share       share = args.grid.share();
    const attn_team<heads> team(share, args.q.n);

    float * scores = args.scores + ((int64_t) share.unit.index*args.grid.units.n_group + share.first_head)*args.stride;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float queries[heads][ATTN_PIECE];
    team.load_queries(queries, args.q, args.grid.units.n_group);

    for (int start = team.first_row; args.blocks.get(share.unit, start) >= 0; start += team.row_step) {
        const int first = start + team.index*ATTN_TEAM_ROWS;

        attn_piece<type> means[ATTN_TEAM_ROWS];
        attn_piece<type> deviations[ATTN_TEAM_ROWS];
#pragma unroll
        for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
            const int block = args.blocks.get(share.unit, first + r);

            means[r]      = team.template load<type>(args.means,      block);
            deviations[r] = team.template load<type>(args.deviations, block);
        }

        float sums[ATTN_TEAM_ROWS][heads] = {};
#pragma unroll
        for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
            float mean[ATTN_PIECE];
            float deviation[ATTN_PIECE];
            means[r].unpack(mean);
            deviations[r].unpack(deviation);
#pragma unroll
            for (int i = 0; i < heads*ATTN_PIECE; ++i) {
                const int h = i/ATTN_PIECE;
                const int c = i % ATTN_PIECE;

                sums[r][h] += queries[h][c]*mean[c];
                sums[r][h] += fabsf(queries[h][c])*(args.spread*deviation[c]);
            }
        }
        team.sum(sums);

#pragma unroll
        for (int i = 0; i < ATTN_TEAM_ROWS*heads; ++i) {
            const int r = i/heads;
            const int h = i % heads;

            if (team.lane == 0 && h < share.n_heads && first + r < args.blocks.size) {
                scores[(int64_t) h*args.stride + first + r] = args.scale*sums[r][h];
            }
        }
    }
}

static void attn_score_cuda(const attn_score_args & args, cudaStream_t stream) {
    attn_with_team(args.means.type, args.grid.units, [&](auto type, auto heads) {
        ggml_cuda_launch(attn_score<decltype(type)::value, decltype(heads)::value>, {dim3(args.grid.blocks()), dim3(ATTN_THREADS), 0, stream}, args);
    });
}

// Of a warp, in the kernel for many queries. A block has two warps each way.
static constexpr int ATTN_SCORE_QUERIES = attn_panels::tile_rows/2;
static constexpr int ATTN_SCORE_BLOCKS  = 64;

#ifdef AMPERE_MMA_AVAILABLE

// A piece as two F16 terms, whose sum keeps 22 bits of it.
struct attn_split_piece {
    half2 terms[2][ATTN_PAIRS];

    // With `magnitudes`, of their absolute values times `factor`.
    template <ggml_type type>
    __device__ __forceinline__ void set(const attn_piece<type> & piece, const bool magnitudes = false, const float factor = 1.0f) {
        float x[ATTN_PIECE];
        piece.unpack(x);
#pragma unroll
        for (int c = 0; c < ATTN_PIECE; ++c) {
            x[c] = magnitudes ? factor*fabsf(x[c]) : x[c];
        }
#pragma unroll
        for (int i = 0; i < 2*ATTN_PAIRS; ++i) {
            terms[i % 2][i/2] = attn_split_pair(x[i/2*2], x[i/2*2 + 1], i % 2);
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE

// For many queries, on tensor cores: the scores of all blocks, candidates or not. q is F32.
// The order of the channels in a product is free, so each lane loads its operands as whole pieces, with no shared memory.
template <ggml_type type>
__launch_bounds__(ATTN_THREADS, 2)
static __global__ void attn_score_dense(const attn_score_args args, const attn_panels panels, const int n_columns) {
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
        const attn_panel_row row = panels.row(tile, warp/2*ATTN_SCORE_QUERIES + 8*r + quad);

        queries[r] = row.query(args.q, panels.units);
        scores[r]  = row.exists ? args.scores + row.index(panels.units)*args.stride : nullptr;
    }

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    attn_mma_d sums[n_rows/2][n_keys];

    const auto add = [&](const attn_rows & x, const bool of_deviations) {
        // In this order of the columns, a lane ends with four adjacent scores in each two products.
        const char * keys[n_keys];
#pragma unroll
        for (int j = 0; j < n_keys; ++j) {
            keys[j] = panels.kv_row(x, tile, min(first + j/2*16 + quad/2*4 + j % 2*2 + quad % 2, args.blocks.size - 1));
        }

        for (int i = place; i < x.n/ATTN_PIECE; i += 4) {
            attn_piece<GGML_TYPE_F32> query_pieces[n_rows];
            attn_piece<type>          key_pieces[n_keys];
#pragma unroll
            for (int r = 0; r < n_rows; ++r) {
                query_pieces[r].load(queries[r], i);
            }
#pragma unroll
            for (int j = 0; j < n_keys; ++j) {
                key_pieces[j].load(keys[j], i);
            }

            attn_split_piece q[n_rows];
#pragma unroll
            for (int r = 0; r < n_rows; ++r) {
                q[r].set(query_pieces[r], of_deviations, args.spread);
            }
#pragma unroll
            for (int j = 0; j < n_keys; ++j) {
                attn_split_piece k;
                if constexpr (type == GGML_TYPE_F16) {
                    attn_pairs(k.terms[0], key_pieces[j]);
                } else {
                    k.set(key_pieces[j]);
                }

                // The product of the two small terms is left out, and F16 keys have none.
#pragma unroll
                for (int t = 0; t < (type == GGML_TYPE_F16 ? 2 : 3); ++t) {
#pragma unroll
                    for (int m = 0; m < n_rows; ++m) {
                        const half2 * low  = q[m/2*2].terms[t % 2]     + m % 2*2;
                        const half2 * high = q[m/2*2 + 1].terms[t % 2] + m % 2*2;
                        const half2 * key  = k.terms[t/2]              + m % 2*2;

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
    GGML_UNUSED_VARS(args, panels, n_columns);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

static void attn_score_dense_cuda(const attn_score_args & args, cudaStream_t stream) {
    const attn_panels panels    = attn_panels::of(args.grid.units);
    const int         n_columns = attn_ceil_div(args.blocks.size, 2*ATTN_SCORE_BLOCKS);

    attn_with_type(args.means.type, [&](auto type) {
        ggml_cuda_launch(attn_score_dense<decltype(type)::value>, {dim3(panels.count()*n_columns), dim3(ATTN_THREADS), 0, stream}, args, panels, n_columns);
    });
}
