#pragma once

// refine: score the candidates, select the best, and attend to them. All counts stay on the device, so a CUDA graph can replay it.

#include "argsort.cuh"
#include "attn-select.cuh"

struct attn_score_args {
    attn_grid  grid;
    attn_rows  q, means, deviations;
    attn_lists blocks;
    int        n_channels;
    float      scale;
    float      spread;
    float *    scores; // [unit][head][blocks.size]
};

template <ggml_type type, int heads>
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_score(const attn_score_args args) {
    const attn_share       share = args.grid.share();
    const attn_team<heads> team(share, args.q.n);

    float * scores = args.scores + ((int64_t) share.unit.index*args.grid.units.n_group + share.first_head)*args.blocks.size;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float queries[heads][ATTN_PIECE];
    team.load_queries(queries, args.q, args.grid.units.n_group, args.n_channels);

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
                scores[(int64_t) h*args.blocks.size + first + r] = args.scale*sums[r][h];
            }
        }
    }
}

static void attn_score_cuda(const attn_score_args & args, cudaStream_t stream) {
    attn_with_team(args.means.type, args.grid.units, [&](auto type, auto heads) {
        ggml_cuda_kernel_launch(attn_score<decltype(type)::value, decltype(heads)::value>, {dim3(args.grid.blocks()), dim3(ATTN_THREADS), 0, stream}, args);
    });
}

static void attn_refine_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * q         = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k         = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v         = dst->src[GGML_ATTN_SRC_V];
    const ggml_tensor * summaries = dst->src[GGML_ATTN_SRC_SUMMARIES];

    const ggml_attn_params p = attn_params(dst);

    const int d = k->ne[0];

    const attn_units all   = attn_units::of(q, k);
    attn_candidates  lists = attn_candidates::of(dst);

    const int  n_blocks = lists.blocks.size;
    const bool ranks    = lists.budgets || lists.limit < n_blocks;
    const bool pools    = ranks && p.pooled;

    // A block of one row is its own summary.
    const attn_rows key_means   = summaries ? attn_rows::of(summaries, 0, d) : attn_rows::of(k);
    const attn_rows deviations  = summaries ? attn_rows::of(summaries, d, d) : attn_rows{};
    const attn_rows value_means = summaries && pools ? attn_rows::of(summaries, 2*d, v->ne[0]) : attn_rows::of(v);

    attn_grid score_grid  = attn_grid::of(ctx, all, attn_team_heads(all), n_blocks);
    attn_grid pooled_grid = attn_attend_grid(ctx, all, key_means, value_means, n_blocks);

    attn_listed_args exact = {};
    exact.q          = attn_rows::of(q);
    exact.k          = attn_rows::of(k);
    exact.v          = attn_rows::of(v);
    exact.mask       = attn_rows::of(dst->src[GGML_ATTN_SRC_MASK]);
    exact.grid       = attn_attend_grid(ctx, all, exact.k, exact.v, std::min<int64_t>(k->ne[1], lists.rows.size + (int64_t) lists.limit*p.block));
    exact.scale      = p.scale;
    exact.n_partials = exact.grid.n_splits + (pools ? pooled_grid.n_splits : 0);

    // The scratch of one unit. Many queries go in batches.
    const size_t n_scores  = ranks ? (size_t) all.n_group*n_blocks : 0;
    const size_t n_floats  = n_scores + exact.partials_size();
    const size_t n_indices = n_blocks + lists.plan_size(dst);
    const size_t batch     = ggml_cuda_chunk_nrows(n_floats*sizeof(float) + n_indices*sizeof(int32_t), all.count);

    ggml_cuda_pool_alloc<float>       floats (ctx.pool(), batch*n_floats);
    ggml_cuda_pool_alloc<int32_t>     indices(ctx.pool(), batch*n_indices);
    ggml_cuda_pool_alloc<attn_counts> counts (ctx.pool(), batch);

    float *   scores = floats.get();
    int32_t * order  = indices.get();

    exact.partials = scores + batch*n_scores;

    for (attn_units units = all; units.first < all.count; units.first += batch) {
        units.count = std::min<int64_t>(batch, all.count - units.first);

        score_grid.units = pooled_grid.units = exact.grid.units = units;

        lists.plan(dst, units, order + batch*n_blocks, ctx.stream());

        if (ranks) {
            attn_score_cuda({score_grid, exact.q, key_means, deviations, lists.blocks, p.n_channels, p.scale, p.spread, scores}, ctx.stream());
        }

        ggml_cuda_kernel_launch(attn_select, attn_block_a_unit(units, n_blocks, ctx.stream()), attn_select_args{units, lists, scores, order, counts.get()});

        exact.terms = {lists.rows, {order, n_blocks, true}, counts.get(), init_fastdiv_values(p.block), false};
        attn_attend_cuda(ctx, exact);

        if (pools) {
            attn_listed_args pooled = exact;
            pooled.grid          = pooled_grid;
            pooled.k             = key_means;
            pooled.v             = value_means;
            pooled.mask          = {};
            pooled.terms.block   = init_fastdiv_values(1);
            pooled.terms.pooled  = true;
            pooled.bias          = logf(p.block);
            pooled.first_partial = exact.grid.n_splits;
            attn_attend_cuda(ctx, pooled);
        }

        attn_merge_cuda(exact, (float *) dst->data, ctx.stream());
    }
}
