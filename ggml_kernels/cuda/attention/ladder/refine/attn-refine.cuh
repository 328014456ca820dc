#pragma once

// refine: score the candidates, select the best, and attend to them. All counts stay on the device, so a CUDA graph can replay it.

#include "attn-score.cuh"
#include "attn-select.cuh"
#include "ggml-cuda/attention/ladder/attn-channels.cuh"
#include "ggml-cuda/attention/ladder/attn-dense.cuh"

static void attn_refine_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * q         = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k         = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v         = dst->src[GGML_ATTN_SRC_V];
    const ggml_tensor * summaries = dst->src[GGML_ATTN_SRC_SUMMARIES];

    const ggml_attn_params p   = attn_params(dst);
    const attn_groups      all = attn_groups::of(q, k);

    attn_candidates lists = attn_candidates::of(dst);

    const int  d        = k->ne[0];
    const int  n_blocks = lists.blocks.size;
    const int  n_exact  = std::min<int64_t>(k->ne[1], lists.rows.size + (int64_t) lists.limit*p.block);
    const bool ranks    = lists.budgets || lists.limit < n_blocks;
    const bool pools    = ranks && p.pooled;

    attn_listed_args exact = {attn_segment::of(dst), {}};

    // A block of one row is its own summary.
    attn_listed_args pooled = exact;
    pooled.k      = summaries ? attn_rows::of(summaries, 0, d) : exact.k;
    pooled.v      = summaries && pools ? attn_rows::of(summaries, 2*d, v->ne[0]) : exact.v;
    pooled.mask   = {};
    pooled.bias   = logf(p.block);
    pooled.n_rows = k->ne[1]/p.block;

    exact.grid           = attn_attend_grid(ctx, all, exact.k, exact.v, n_exact);
    pooled.grid          = attn_attend_grid(ctx, all, pooled.k, pooled.v, n_blocks);
    pooled.first_partial = exact.grid.n_splits;
    pooled.n_partials    = exact.n_partials = exact.grid.n_splits + (pools ? pooled.grid.n_splits : 0);

    // A group reads every candidate's summary too.
    const bool dense = attn_dense_pays(ctx, dst, (int64_t) lists.limit*p.block + (ranks ? n_blocks : 0));

    // attn_score_dense reads vectors of F32.
    const bool copies = ranks && (p.n_channels < d || (dense && !(q->type == GGML_TYPE_F32 && attn_has_vecs(q))));

    ggml_cuda_pool_alloc<float> reduced;

    attn_score_args score = {};
    score.grid       = attn_grid::of(attn_wave(ctx), all, attn_subwarp_heads(all), n_blocks);
    score.q          = copies ? attn_channels_cuda(ctx, q, p.n_channels, reduced) : exact.q;
    score.means      = pooled.k;
    score.deviations = summaries ? attn_rows::of(summaries, d, d) : attn_rows{};
    score.scale      = p.scale;
    score.spread     = p.spread;
    score.stride     = ranks ? GGML_PAD(n_blocks, 4) : 0;

    const bool by_block = dense && exact.mask.data;

    // The scratch of one group.
    const size_t n_scores  = (size_t) all.group_size*score.stride;
    const size_t n_ranks   = all.group_size > 1 || by_block ? score.stride : 0;
    const size_t n_floats  = n_scores + n_ranks + (dense ? 0 : exact.partials_size());
    const size_t n_others  = pools ? n_blocks : 0;
    const size_t n_indices = sizeof(attn_counts)/sizeof(int32_t) + lists.limit + n_others + lists.scratch_size(dst);
    const size_t nbytes    = n_floats*sizeof(float) + n_indices*sizeof(int32_t);

    const auto run = [&](const attn_groups & groups) {
        ggml_cuda_pool_alloc<char> scratch(ctx.pool(), groups.count*nbytes);

        char *     next = scratch.get();
        const auto take = [&](const size_t n_words) { return n_words > 0 ? std::exchange(next, next + groups.count*n_words*sizeof(float)) : nullptr; };

        score.grid.groups = pooled.grid.groups = exact.grid.groups = groups;
        score.scores      = (float *) take(n_scores);

        attn_select_args select = {groups, {}, score.scores, (float *) take(n_ranks), score.stride, by_block, nullptr, nullptr, nullptr};
        select.counts = (attn_counts *) take(sizeof(attn_counts)/sizeof(int32_t));
        select.best   = (int32_t *) take(lists.limit);
        select.others = (int32_t *) take(n_others);

        pooled.partials = exact.partials = (float *) take(dense ? 0 : exact.partials_size());

        lists.build(dst, groups, (int32_t *) next, ctx.stream());
        select.lists = lists;
        score.blocks = lists.blocks;

        if (ranks) {
            (dense ? attn_score_dense_cuda : attn_score_cuda)(score, ctx.stream());
        }
        attn_select_cuda(ctx, select);

        exact.entries = {lists.rows, {select.best, lists.limit, true}, select.counts, init_fastdiv_values(p.block)};
        attn_attend_cuda(ctx, exact);

        if (pools) {
            pooled.entries.rows = {select.others, n_blocks, true};
            attn_attend_cuda(ctx, pooled);
        }
        if (!dense) {
            attn_merge_cuda(exact, (float *) dst->data, ctx.stream());
        }
    };

    if (!dense) {
        return attn_in_batches(all, nbytes, run);
    }
    // Scores count three times. On an H100, batches with a third of the usual scratch are no slower.
    attn_dense_cuda(ctx, dst, exact, pools ? &pooled : nullptr,
        [&](const attn_groups & groups) { attn_in_batches(groups, nbytes + 2*n_scores*sizeof(float), run); });
}
