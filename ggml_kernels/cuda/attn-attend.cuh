#pragma once

// Split-K attention over rows that are read in place. Each split leaves a partial result, and attn_merge joins them.

#include "attn-team.cuh"

#include <cfloat>

// The maximum of no logits. It is finite, so that the difference of two is never NaN.
static constexpr float ATTN_NO_LOGIT = -FLT_MAX/2;

// A partial result is the weighted sum of the values, then these.
enum { ATTN_PARTIAL_MAX, ATTN_PARTIAL_SUM, ATTN_PARTIAL_EXTRA };

struct attn_attend_args {
    attn_grid  grid;
    attn_rows  q, k, v, mask;
    float      scale;
    float      bias;
    float *    partials;   // [unit][head][n_partials][v.n + ATTN_PARTIAL_EXTRA]
    int        n_partials;
    int        first_partial;
};

// One split of a softmax of n_terms terms. row_of gives a term's row of K and V, or -1 to leave it out unread.
template <ggml_type type, int heads, typename RowOf>
static __device__ __forceinline__ void attn_attend_split(const attn_attend_args & args, const attn_team<heads> & team, const int n_terms, const RowOf & row_of) {
    // Rows are looked up one step ahead, so that no load of K waits for another load.
    int rows[ATTN_TEAM_ROWS];
    const auto look_up = [&](const int start) {
#pragma unroll
        for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
            const int t = start + team.index*ATTN_TEAM_ROWS + r;
            rows[r] = t < n_terms ? row_of(t) : -1;
        }
    };
    look_up(team.first_row);

    float queries[heads][ATTN_PIECE];
    team.load_queries(queries, args.q, args.grid.units.n_group, args.q.n);

    const half * mask = (const half *) args.mask.row(team.unit.i1, 0, team.unit.i3);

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
            keys[r]   = team.template load<type>(args.k, rows[r]);
            values[r] = team.template load<type>(args.v, rows[r]);
            biases[r] = rows[r] < 0 ? -INFINITY : mask ? __half2float(mask[rows[r]]) : args.bias;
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

    // The teams of the block join their results.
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
    __syncthreads();

    const int n_teams = ATTN_THREADS >> args.grid.log_lanes;
    const int dv      = args.v.n;

    for (int i = threadIdx.x; i < team.n_heads*dv; i += ATTN_THREADS) {
        const int h = i/dv;
        const int c = i % dv;

        float maximum = ATTN_NO_LOGIT;
        for (int t = 0; t < n_teams; ++t) {
            maximum = fmaxf(maximum, team_maxima[h][t]);
        }
        float sum    = 0.0f;
        float result = 0.0f;
        for (int t = 0; t < n_teams; ++t) {
            const float weight = expf(team_maxima[h][t] - maximum);

            sum    += weight*team_sums[h][t];
            result += weight*team_results[h][t*team.lanes*ATTN_PIECE + c];
        }

        const int64_t head    = (int64_t) team.unit.index*args.grid.units.n_group + team.first_head + h;
        float *       partial = args.partials + (head*args.n_partials + args.first_partial + team.split)*(dv + ATTN_PARTIAL_EXTRA);

        partial[c] = result;
        if (c == 0) {
            partial[dv + ATTN_PARTIAL_MAX] = maximum;
            partial[dv + ATTN_PARTIAL_SUM] = sum;
        }
    }
}

// One block for each row of the result. A query that saw nothing gets zeros.
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_merge(const float * partials, float * dst, const int n_partials, const int dv) {
    const int stride = dv + ATTN_PARTIAL_EXTRA;

    partials += (int64_t) blockIdx.x*n_partials*stride;
    dst      += (int64_t) blockIdx.x*dv;

    ggml_cuda_pdl_sync();

    float maximum = ATTN_NO_LOGIT;
#pragma unroll 8
    for (int i = 0; i < n_partials; ++i) {
        maximum = fmaxf(maximum, partials[i*stride + dv + ATTN_PARTIAL_MAX]);
    }

    for (int c = threadIdx.x; c < dv; c += ATTN_THREADS) {
        float sum    = 0.0f;
        float result = 0.0f;
#pragma unroll 8
        for (int i = 0; i < n_partials; ++i) {
            const float weight = expf(partials[i*stride + dv + ATTN_PARTIAL_MAX] - maximum);

            sum    += weight*partials[i*stride + dv + ATTN_PARTIAL_SUM];
            result += weight*partials[i*stride + c];
        }
        dst[c] = sum == 0.0f ? 0.0f : result/sum;
    }
}

// The floats of partial results that one unit takes.
static size_t attn_partials_size(const attn_attend_args & args) {
    return (size_t) args.grid.units.n_group*args.n_partials*(args.v.n + ATTN_PARTIAL_EXTRA);
}

// dst is the result of all batches.
static void attn_merge_cuda(const attn_attend_args & args, float * dst, cudaStream_t stream) {
    const attn_units & units = args.grid.units;

    ggml_cuda_kernel_launch(attn_merge, {dim3(units.count*units.n_group), dim3(ATTN_THREADS), 0, stream},
        args.partials, dst + (int64_t) units.first*units.n_group*args.v.n, args.n_partials, args.v.n);
}
