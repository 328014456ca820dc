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
    const attn_team<heads> team(args.grid);

    float * scores = args.scores + ((int64_t) team.unit.index*args.grid.units.n_group + team.first_head)*args.blocks.size;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float queries[heads][ATTN_PIECE];
    team.load_queries(queries, args.q, args.grid.units.n_group, args.n_channels);

    for (int start = team.first_row; args.blocks.get(team.unit, start) >= 0; start += team.row_step) {
        const int first = start + team.index*ATTN_TEAM_ROWS;

        attn_piece<type> means[ATTN_TEAM_ROWS];
        attn_piece<type> deviations[ATTN_TEAM_ROWS];
#pragma unroll
        for (int r = 0; r < ATTN_TEAM_ROWS; ++r) {
            const int block = args.blocks.get(team.unit, first + r);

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

            if (team.lane == 0 && h < team.n_heads && first + r < args.blocks.size) {
                scores[(int64_t) h*args.blocks.size + first + r] = args.scale*sums[r][h];
            }
        }
    }
}

static void attn_score_cuda(const attn_score_args & args, cudaStream_t stream) {
    args.grid.launch(args.means.type, stream, [&](auto type, auto heads, const ggml_cuda_kernel_launch_params & params) {
        ggml_cuda_kernel_launch(attn_score<decltype(type)::value, decltype(heads)::value>, params, args);
    });
}

static bool attn_refine_supported(const ggml_tensor * dst) {
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v = dst->src[GGML_ATTN_SRC_V];

    return k->type == v->type && attn_has_pieces(k) && attn_has_pieces(v) && std::max(k->ne[0], v->ne[0]) <= ATTN_MAX_HEAD;
}

static void attn_refine_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * q         = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k         = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v         = dst->src[GGML_ATTN_SRC_V];
    const ggml_tensor * mask      = dst->src[GGML_ATTN_SRC_MASK];
    const ggml_tensor * summaries = dst->src[GGML_ATTN_SRC_SUMMARIES];
    const ggml_tensor * budgets   = dst->src[GGML_ATTN_SRC_BUDGETS];

    const ggml_attn_params p = attn_params(dst);

    const int n  = k->ne[1];
    const int d  = k->ne[0];
    const int dv = v->ne[0];

    const auto lists_of = [&](const ggml_attn_src src, const int size) {
        const ggml_tensor * t = dst->src[src];
        return t ? attn_lists{(const int32_t *) t->data, (int) t->ne[0], false} : attn_lists{nullptr, size, true};
    };
    attn_lists rows   = lists_of(GGML_ATTN_SRC_ROWS,   mask ? n : 0);
    attn_lists blocks = lists_of(GGML_ATTN_SRC_BLOCKS, n/p.block);

    const attn_units all = attn_units::of(q, k);

    const int  limit = std::min(p.n_rows/p.block, blocks.size);
    const bool ranks = budgets || limit < blocks.size;
    const bool pools = ranks && p.pooled;

    // A block of one row is its own summary.
    const attn_rows key_means   = summaries ? attn_rows::of(summaries, 0, d) : attn_rows::of(k);
    const attn_rows deviations  = summaries ? attn_rows::of(summaries, d, d) : attn_rows{};
    const attn_rows value_means = summaries && pools ? attn_rows::of(summaries, 2*d, dv) : attn_rows::of(v);

    attn_grid score_grid  = attn_grid::of(ctx, all, d, blocks.size);
    attn_grid pooled_grid = attn_grid::of(ctx, all, std::max(d, dv), blocks.size);

    attn_listed_args exact = {};
    exact.grid       = attn_grid::of(ctx, all, std::max(d, dv), std::min<int64_t>(n, rows.size + (int64_t) limit*p.block));
    exact.q          = attn_rows::of(q);
    exact.k          = attn_rows::of(k);
    exact.v          = attn_rows::of(v);
    exact.mask       = attn_rows::of(mask);
    exact.scale      = p.scale;
    exact.n_partials = exact.grid.n_splits + (pools ? pooled_grid.n_splits : 0);

    // The scratch of one unit. Many queries go in batches.
    const size_t n_scores  = ranks ? (size_t) all.n_group*blocks.size : 0;
    const size_t n_floats  = n_scores + attn_partials_size(exact);
    const size_t n_indices = (size_t) blocks.size + (mask ? blocks.size + rows.size : 0);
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

        const ggml_cuda_kernel_launch_params block_a_unit = attn_select_launch(units, blocks.size, ctx.stream());

        if (mask) {
            const attn_plan_args plan = {units, exact.mask, p.block, p.window, order + 2*batch*blocks.size, order + batch*blocks.size};
            ggml_cuda_kernel_launch(attn_plan, block_a_unit, plan);

            rows.data   = plan.rows;
            blocks.data = plan.blocks;
        }

        if (ranks) {
            attn_score_cuda({score_grid, exact.q, key_means, deviations, blocks, p.n_channels, p.scale, p.spread, scores}, ctx.stream());
        }

        ggml_cuda_kernel_launch(attn_select, block_a_unit,
            attn_select_args{units, rows, blocks, budgets ? (const int32_t *) budgets->data : nullptr, limit, scores, order, counts.get()});

        exact.terms = {rows, {order, blocks.size, true}, counts.get(), init_fastdiv_values(p.block), false};
        attn_attend_cuda(exact, ctx.stream());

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
            attn_attend_cuda(pooled, ctx.stream());
        }

        attn_merge_cuda(exact, (float *) dst->data, ctx.stream());
    }
}
