#pragma once

// One split of attention in F32 on any GPU, and the choice between that and tensor cores.

#include "attn-subwarp.cuh"
#include "ggml-cuda/attention/attn-mma.cuh"

// For an engine with no dynamic shared memory.
struct attn_plain_launch {
    static constexpr size_t nbytes_shared = 0;

    template <typename Kernel, typename... Args>
    static void launch(const Kernel kernel, const int blocks, cudaStream_t stream, const Args &... args) {
        ggml_cuda_launch(kernel, {dim3(blocks), dim3(ATTN_THREADS), 0, stream}, args...);
    }
};

// It has the interface of attn_mma_engine.
template <ggml_type type, int heads_>
struct attn_team_engine : attn_plain_launch {
    static constexpr int head_size = 0; // any
    static constexpr int heads     = heads_;

    template <typename TermOf>
    static __device__ __forceinline__ void attend(
            const attn_attend_args & args, const attn_share & share, const int index, const int n_terms, const TermOf & term_of) {
        const attn_team<heads> team(share, max(args.k.n, args.v.n));

        // Rows are looked up one step ahead, so that no load of K waits for another load.
        attn_term terms[ATTN_TEAM_ROWS];
        const auto look_up = [&](const int start) {
#pragma unroll
            for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
                const int t = start + team.index*ATTN_TEAM_ROWS + r;
                terms[r] = t < n_terms ? term_of(t) : attn_term{};
            }
        };
        look_up(team.first_row);

        float queries[heads][ATTN_PIECE];
        team.load_queries(queries, args.q, args.grid.units.n_group);

        float maxima[heads];
        float sums[heads]                = {};
        float results[heads][ATTN_PIECE] = {};
#pragma unroll
        for (int h = 0; h < heads; ++h) {
            maxima[h] = ATTN_NO_LOGIT;
        }

        for (int start = team.first_row; start < n_terms; start += team.row_step) {
            attn_piece<type> keys[ATTN_TEAM_ROWS];
            attn_piece<type> values[ATTN_TEAM_ROWS];
            float            biases[ATTN_TEAM_ROWS];
#pragma unroll
            for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
                keys[r]   = team.template load<type>(args.k, terms[r].row);
                values[r] = team.template load<type>(args.v, terms[r].row);
                biases[r] = terms[r].bias;
            }
            look_up(start + team.row_step);

            float logits[ATTN_TEAM_ROWS][heads] = {};
#pragma unroll
            for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
                float key[ATTN_PIECE];
                keys[r].unpack(key);
#pragma unroll
                for (int i = 0; i < heads*ATTN_PIECE; ++i) {
                    logits[r][i/ATTN_PIECE] += queries[i/ATTN_PIECE][i % ATTN_PIECE]*key[i % ATTN_PIECE];
                }
            }
            team.sum(logits);

#pragma unroll
            for (int h = 0; h < heads; ++h) {
                const float earlier = maxima[h];
#pragma unroll
                for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
                    logits[r][h] = args.scale*logits[r][h] + biases[r];
                    maxima[h]    = fmaxf(maxima[h], logits[r][h]);
                }
                const float shrink = expf(earlier - maxima[h]);

                sums[h] *= shrink;
#pragma unroll
                for (int c = 0; c < ATTN_PIECE; ++c) {
                    results[h][c] *= shrink;
                }
            }

#pragma unroll
            for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
                float value[ATTN_PIECE];
                values[r].unpack(value);
#pragma unroll
                for (int h = 0; h < heads; ++h) {
                    const float weight = expf(logits[r][h] - maxima[h]);

                    sums[h] += weight;
#pragma unroll
                    for (int c = 0; c < ATTN_PIECE; ++c) {
                        results[h][c] += weight*value[c];
                    }
                }
            }
        }

        __shared__ float team_maxima [heads][ATTN_THREADS];
        __shared__ float team_sums   [heads][ATTN_THREADS];
        __shared__ float team_results[heads][ATTN_THREADS*ATTN_PIECE];

#pragma unroll
        for (int h = 0; h < heads; ++h) {
            if (team.lane == 0) {
                team_maxima[h][team.index] = maxima[h];
                team_sums  [h][team.index] = sums[h];
            }
#pragma unroll
            for (int c = 0; c < ATTN_PIECE; ++c) {
                team_results[h][threadIdx.x*ATTN_PIECE + c] = results[h][c];
            }
        }
        attn_store_partial(args, share, index, team.count, [&](const int h, const int t, const int c) {
            return attn_softmax{team_maxima[h][t], team_sums[h][t], team_results[h][t*team.lanes*ATTN_PIECE + c]};
        });
    }
};

// Calls f with the fastest engine for these rows.
template <typename F>
static void attn_with_engine(const ggml_backend_cuda_context & ctx, const attn_units & units, const attn_rows & k, const attn_rows & v, const F & f) {
    if (attn_mma_takes(attn_device(ctx).cc, k, v)) {
        return attn_with_mma_engine(k, f);
    }
    attn_with_team(k.type, units, [&](auto type, auto heads) { f(attn_team_engine<decltype(type)::value, decltype(heads)::value>()); });
}

// How many blocks of that engine the device holds at once.
static int attn_attend_wave(const ggml_backend_cuda_context & ctx, const attn_units & units, const attn_rows & k, const attn_rows & v) {
    int wave = 0;
    attn_with_engine(ctx, units, k, v, [&](auto engine) { wave = attn_wave(ctx, decltype(engine)::nbytes_shared); });
    return wave;
}

// For up to n_rows of k and v a unit.
static attn_grid attn_attend_grid(const ggml_backend_cuda_context & ctx, const attn_units & units, const attn_rows & k, const attn_rows & v, const int n_rows) {
    return attn_grid::of(attn_attend_wave(ctx, units, k, v), units, attn_mma_takes(attn_device(ctx).cc, k, v) ? ATTN_MMA_HEADS : attn_team_heads(units), n_rows);
}
