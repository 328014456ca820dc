// refine: ranks blocks of rows by their summaries, and attends to the best of them exactly.

#include "unit.h"

namespace {

struct refine_work : attn_unit_work {
    float * probes; // [n_group][2*d], what multiplies a summary

    refine_work(const ggml_tensor * dst, attn_arena & arena) : attn_unit_work(dst, arena, 0) {
        probes = arena.take<float>(n_group*2*d);
    }

    void score() const {
        for (int64_t h = 0; h < n_group; ++h) {
            float * probe = probes + h*2*d;

            reduce_query(probe, h);
            for (int64_t c = 0; c < d; ++c) {
                probe[d + c] = p.spread*copysignf(probe[c], p.scale);
            }
        }

        const attn_rows keys = summaries ? attn_rows(summaries, i2, i3, 0, 2*d) : attn_rows(k, i2, i3);

        for (int64_t b = 0; b < n_blocks; ++b) {
            const float * key = keys.get(blocks[b], row);
            for (int64_t h = 0; h < n_group; ++h) {
                scores[h*n_blocks + b] = attn_dot(keys.n, probes + h*2*d, key);
            }
        }
    }

    void run(int64_t unit) {
        const int64_t n_best = begin(unit);

        if (n_best < n_blocks) {
            score();
            select_by_scores(n_blocks, n_best);
        } else {
            std::iota(order, order + n_blocks, 0);
        }

        for (int64_t i = 0; i < n_best; ++i) {
            for (int32_t r = 0; r < p.block; ++r) {
                terms[n_terms++] = { blocks[order[i]]*p.block + r, 0.0f };
            }
        }

        const int64_t n_exact = n_terms;

        if (p.pooled) {
            const float bias = logf(p.block);
            for (int64_t i = n_best; i < n_blocks; ++i) {
                terms[n_terms++] = { blocks[order[i]], bias };
            }
        }

        attend(n_exact);
    }
};

}

const ggml_cpu_attn_kernel ggml_cpu_attn_refine = { attn_work_size<refine_work>, attn_run_units<refine_work> };
