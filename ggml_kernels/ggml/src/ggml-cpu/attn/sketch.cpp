// sketch: ranks single rows by the keys that their blocks' sketches give, and attends to the best of them exactly.

#include "unit.h"

#include <array>

namespace {

using byte_signs = std::array<float, 8>;

// -1 for each bit of a byte that is set, and 1 for the others
constexpr auto signs_of_bytes = [] {
    std::array<byte_signs, 256> signs = {};
    for (int i = 0; i < 256*8; ++i) {
        signs[i/8][i % 8] = i/8 >> i % 8 & 1 ? -1.0f : 1.0f;
    }
    return signs;
}();

struct sketch_work : attn_unit_work {
    float * probes; // [n_group][d], the reduced queries

    sketch_work(const ggml_tensor * dst, attn_arena & arena) : attn_unit_work(dst, arena, GGML_ATTN_SKETCH_HAND*GGML_ATTN_SKETCH_BLOCK) {
        probes = arena.take<float>(n_group*d);
    }

    // the scores of a block's rows, with those of the heads `stride` apart
    void score(float * y, int64_t stride, int32_t block) const {
        const ggml_fp16_t * sketch = (const ggml_fp16_t *) attn_rows::start(summaries, i2, i3) + block*3*d;
        const uint16_t *    below  = sketch + 2*d;

        ggml_cpu_fp16_to_fp32(sketch, row, 2*d);

        for (int64_t h = 0; h < n_group; ++h) {
            const float * probe = probes + h*d;

            float sums[GGML_ATTN_SKETCH_BLOCK] = {};
            for (int64_t c = 0; c < d; ++c) {
                const byte_signs & low  = signs_of_bytes[below[c] & 0xff];
                const byte_signs & high = signs_of_bytes[below[c] >> 8];
                const float        term = probe[c]*row[d + c];

                for (int r = 0; r < 8; ++r) {
                    sums[r]     += term*low[r];
                    sums[r + 8] += term*high[r];
                }
            }

            const float of_mean = attn_dot(d, probe, row);
            for (int32_t r = 0; r < p.block; ++r) {
                y[h*stride + r] = of_mean + p.spread*sums[r];
            }
        }
    }

    void run(int64_t unit) {
        const int64_t budget  = begin(unit)*p.block;
        const int64_t n_hands = (n_blocks + GGML_ATTN_SKETCH_HAND - 1)/GGML_ATTN_SKETCH_HAND;

        for (int64_t h = 0; h < n_group; ++h) {
            reduce_query(probes + h*d, h);
        }

        for (int64_t hand = 0, dealt = 0; hand < n_hands; ++hand) {
            const int64_t size   = (n_blocks - hand + n_hands - 1)/n_hands;
            const int64_t n_best = budget*(dealt + size)/n_blocks - budget*dealt/n_blocks;

            dealt += size;

            for (int64_t i = 0; i < size; ++i) {
                score(scores + i*p.block, size*p.block, blocks[hand + i*n_hands]);
            }
            select_by_scores(size*p.block, n_best);

            for (int64_t i = 0; i < n_best; ++i) {
                terms[n_terms++] = { blocks[hand + order[i]/p.block*n_hands]*p.block + order[i] % p.block, 0.0f };
            }
        }

        attend(n_terms);
    }
};

}

const ggml_cpu_attn_kernel ggml_cpu_attn_sketch = { attn_work_size<sketch_work>, attn_run_units<sketch_work> };
