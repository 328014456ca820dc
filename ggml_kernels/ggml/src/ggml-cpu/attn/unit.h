#pragma once

// What the versions that select rows share. A unit is one query and all query heads of one KV head, so each row is converted once.

#include "kernel.h"

#include <numeric>

// a row of the softmax, and what is added to its logit
struct attn_term {
    int32_t row;
    float   bias;
};

struct attn_unit_work {
    const ggml_tensor *    dst;
    const ggml_tensor *    q;
    const ggml_tensor *    k;
    const ggml_tensor *    v;
    const ggml_tensor *    summaries;
    const ggml_attn_params p;

    const int64_t d;
    const int64_t n_group;
    const int64_t max_blocks;

    // the unit in hand
    int64_t i1 = 0;
    int64_t i2 = 0; // the KV head
    int64_t i3 = 0;

    int64_t n_blocks = 0;
    int64_t n_terms  = 0;

    float *     row;
    float *     queries; // [n_group][d]
    int32_t *   order;   // channels, then what is ranked
    int32_t *   blocks;  // the candidates
    float *     ranks;
    float *     exps;
    attn_term * terms;
    float *     scores;  // [n_group][what is ranked], then [n_group][n_terms]

    // a version ranks up to max_ranked things at a time; 0 stands for all candidates
    attn_unit_work(const ggml_tensor * dst, attn_arena & arena, int64_t max_ranked) :
            dst(dst), q(dst->src[GGML_ATTN_SRC_Q]), k(dst->src[GGML_ATTN_SRC_K]), v(dst->src[GGML_ATTN_SRC_V]),
            summaries(dst->src[GGML_ATTN_SRC_SUMMARIES]), p(attn_params(dst)), d(k->ne[0]), n_group(q->ne[2]/k->ne[2]),
            max_blocks(dst->src[GGML_ATTN_SRC_BLOCKS] ? dst->src[GGML_ATTN_SRC_BLOCKS]->ne[0] : k->ne[1]/p.block) {
        const ggml_tensor * listed    = dst->src[GGML_ATTN_SRC_ROWS];
        const int64_t       max_terms = listed ? listed->ne[0] + p.n_rows + max_blocks : k->ne[1];

        max_ranked = max_ranked ? max_ranked : max_blocks;

        row     = arena.take<float>    (std::max(2*d, v->ne[0]));
        queries = arena.take<float>    (n_group*d);
        order   = arena.take<int32_t>  (std::max(d, max_ranked));
        blocks  = arena.take<int32_t>  (max_blocks);
        ranks   = arena.take<float>    (max_ranked);
        exps    = arena.take<float>    (max_ranked);
        terms   = arena.take<attn_term>(max_terms);
        scores  = arena.take<float>    (n_group*std::max(max_terms, max_ranked));
    }

    // sets the candidates and the rows outside them, and returns how many blocks' worth of rows to select
    int64_t begin(int64_t unit) {
        i1 = unit % q->ne[1];
        i2 = unit/q->ne[1] % k->ne[2];
        i3 = unit/q->ne[1] / k->ne[2];

        n_blocks = 0;
        n_terms  = 0;

        const int64_t budget = dst->src[GGML_ATTN_SRC_BLOCKS] ? plan_from_lists() : plan_from_mask();
        return std::min(budget, n_blocks);
    }

    // a head's query times the scale, with zeros for all but its largest channels
    void reduce_query(float * y, int64_t h) const {
        const float * query = attn_rows(q, i2*n_group + h, i3).get(i1, row);

        // the order has to be total, so a NaN counts as the largest
        select(d, p.n_channels, [&](int32_t c) { return std::isnan(query[c]) ? INFINITY : fabsf(query[c]); });

        std::fill_n(y, d, 0.0f);
        for (int64_t i = 0; i < p.n_channels; ++i) {
            y[order[i]] = p.scale*query[order[i]];
        }
    }

    // merges the heads' n scores, and moves the n_best of highest rank to the front of `order`, in the order in which they lie
    void select_by_scores(int64_t n, int64_t n_best) const {
        // std::max keeps its first argument when the second is a NaN
        std::fill_n(ranks, n, -INFINITY);
        for (int64_t h = 0; h < n_group; ++h) {
            const float * score = scores + h*n;

            const auto [max, sum] = attn_exp(n, exps, score);
            const float total = max + logf(sum);

            for (int64_t i = 0; i < n; ++i) {
                ranks[i] = std::max(ranks[i], score[i] - total);
            }
        }

        select(n, n_best, [&](int32_t i) { return ranks[i]; });
        std::sort(order, order + n_best);
    }

    // the first n_exact terms are rows of k and v, and the others are summaries
    void attend(int64_t n_exact) const {
        const int64_t dv = v->ne[0];

        const attn_rows exact_k(k, i2, i3);
        const attn_rows exact_v(v, i2, i3);

        const bool      pools    = summaries && p.pooled;
        const attn_rows pooled_k = pools ? attn_rows(summaries, i2, i3, 0,   d)  : exact_k;
        const attn_rows pooled_v = pools ? attn_rows(summaries, i2, i3, 2*d, dv) : exact_v;

        for (int64_t h = 0; h < n_group; ++h) {
            std::copy_n(attn_rows(q, i2*n_group + h, i3).get(i1, row), d, queries + h*d);
        }

        for (int64_t t = 0; t < n_terms; ++t) {
            const float * key = (t < n_exact ? exact_k : pooled_k).get(terms[t].row, row);
            for (int64_t h = 0; h < n_group; ++h) {
                scores[h*n_terms + t] = p.scale*attn_dot(d, queries + h*d, key) + terms[t].bias;
            }
        }

        for (int64_t h = 0; h < n_group; ++h) {
            attn_soft_max(n_terms, scores + h*n_terms);
        }

        float * out = attn_result(dst, i2*n_group, i1, i3);
        std::fill_n(out, n_group*dv, 0.0f);

        for (int64_t t = 0; t < n_terms; ++t) {
            const float * value = (t < n_exact ? exact_v : pooled_v).get(terms[t].row, row);
            for (int64_t h = 0; h < n_group; ++h) {
                ggml_vec_mad_f32(dv, out + h*dv, value, scores[h*n_terms + t]);
            }
        }
    }

private:
    // moves the indices of the n_best largest of n values to the front of `order`; the lower index wins a tie
    template <typename F>
    void select(int64_t n, int64_t n_best, F value) const {
        std::iota(order, order + n, 0);
        std::nth_element(order, order + n_best, order + n, [&](int32_t a, int32_t b) {
            return value(a) > value(b) || (value(a) == value(b) && a < b);
        });
    }

    int64_t plan_from_lists() {
        const auto list = [&](ggml_attn_src src) {
            const ggml_tensor * t    = dst->src[src];
            const int32_t *     data = (const int32_t *) t->data + i3*t->ne[0];
            return std::make_pair(data, attn_list_size(data, t->ne[0]));
        };

        const auto [rows, n_rows] = list(GGML_ATTN_SRC_ROWS);
        for (int64_t i = 0; i < n_rows; ++i) {
            GGML_ASSERT(rows[i] < k->ne[1]);
            terms[n_terms++] = { rows[i], 0.0f };
        }

        const auto [listed, n_listed] = list(GGML_ATTN_SRC_BLOCKS);
        for (int64_t i = 0; i < n_listed; ++i) {
            GGML_ASSERT(listed[i] < summaries->ne[1]);
            blocks[n_blocks++] = listed[i];
        }

        return std::clamp(((const int32_t *) dst->src[GGML_ATTN_SRC_BUDGETS]->data)[i3], 0, p.n_rows/p.block);
    }

    int64_t plan_from_mask() {
        const ggml_tensor * mask = dst->src[GGML_ATTN_SRC_MASK];
        const int32_t       n    = k->ne[1];

        if (!mask) {
            n_blocks = n/p.block;
            std::iota(blocks, blocks + n_blocks, 0);
            return p.n_rows/p.block;
        }

        // scores is free until the ranking
        const float * bias = attn_rows(mask, 0, i3).get(i1, scores);

        const int32_t first = std::find_if(bias, bias + n, [](float x) { return x != -INFINITY; }) - bias;

        int32_t recent = n;
        for (int32_t seen = 0; recent > 0 && seen < p.window; ) {
            seen += bias[--recent] != -INFINITY;
        }

        for (int32_t lo = 0, hi = p.block; lo < n; lo = hi, hi += p.block) {
            if (first < lo && hi <= recent && std::all_of(bias + lo, bias + hi, [](float x) { return x == 0.0f; })) {
                blocks[n_blocks++] = lo/p.block;
                continue;
            }
            for (int32_t i = lo; i < hi; ++i) {
                if (bias[i] != -INFINITY) {
                    terms[n_terms++] = { i, bias[i] };
                }
            }
        }

        return p.n_rows/p.block;
    }
};

// Work has a function run(unit).
template <typename Work>
void attn_run_units(const ggml_compute_params * params, ggml_tensor * dst) {
    auto work = attn_thread_work<Work>(params, dst);

    for (int64_t unit = params->ith; unit < work.q->ne[1]*work.k->ne[2]*work.q->ne[3]; unit += params->nth) {
        work.run(unit);
    }
}
