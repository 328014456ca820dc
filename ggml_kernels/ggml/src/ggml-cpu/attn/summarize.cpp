#include "kernel.h"

namespace {

struct summarize_work {
    float * summary;
    float * row;

    summarize_work(const ggml_tensor * dst, attn_arena & arena) {
        summary = arena.take<float>(dst->ne[0]);
        row     = arena.take<float>(dst->ne[0]);
    }

    void mean(float * y, const attn_rows & x, int64_t first, int64_t block) const {
        std::fill_n(y, x.n, 0.0f);
        for (int64_t i = first; i < first + block; ++i) {
            ggml_vec_acc_f32(x.n, y, x.get(i, row));
        }
        ggml_vec_scale_f32(x.n, y, 1.0f/block);
    }

    // a second pass, since some channels of the keys have a mean far above their spread
    void deviation(float * y, const float * mean, const attn_rows & x, int64_t first, int64_t block) const {
        std::fill_n(y, x.n, 0.0f);
        for (int64_t i = first; i < first + block; ++i) {
            const float * xi = x.get(i, row);
            for (int64_t c = 0; c < x.n; ++c) {
                y[c] += (xi[c] - mean[c])*(xi[c] - mean[c]);
            }
        }
        for (int64_t c = 0; c < x.n; ++c) {
            y[c] = sqrtf(y[c]/block);
        }
    }

    void below(uint16_t * y, const float * mean, const attn_rows & x, int64_t first, int64_t block) const {
        std::fill_n(y, x.n, 0);
        for (int64_t r = 0; r < block; ++r) {
            const float * xi = x.get(first + r, row);
            for (int64_t c = 0; c < x.n; ++c) {
                y[c] |= (xi[c] < mean[c]) << r;
            }
        }
    }
};

void summarize(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * k = dst->src[0];
    const ggml_tensor * v = dst->src[1];

    const int32_t * list = dst->src[2] ? (const int32_t *) dst->src[2]->data : nullptr;

    const int64_t d        = k->ne[0];
    const int64_t block    = k->ne[1]/dst->ne[1];
    const int64_t n_blocks = list ? attn_list_size(list, dst->src[2]->ne[0]) : dst->ne[1];
    const int64_t n_heads  = dst->ne[2]*dst->ne[3];

    const auto work = attn_thread_work<summarize_work>(params, dst);

    for (int64_t i = params->ith; i < n_blocks*n_heads; i += params->nth) {
        const int64_t b  = list ? list[i/n_heads] : i/n_heads;
        const int64_t i2 = i % n_heads % dst->ne[2];
        const int64_t i3 = i % n_heads / dst->ne[2];

        GGML_ASSERT(b < dst->ne[1]);

        const attn_rows keys(k, i2, i3);

        work.mean(work.summary, keys, b*block, block);
        work.deviation(work.summary + d, work.summary, keys, b*block, block);
        if (v) {
            work.mean(work.summary + 2*d, attn_rows(v, i2, i3), b*block, block);
        }

        char * out = (char *) dst->data + b*dst->nb[1] + i2*dst->nb[2] + i3*dst->nb[3];
        if (dst->type == GGML_TYPE_I16) {
            ggml_cpu_fp32_to_fp16(work.summary, (ggml_fp16_t *) out, 2*d);
            ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) out, work.summary, d);
            work.below((uint16_t *) out + 2*d, work.summary, keys, b*block, block);
        } else {
            ggml_get_type_traits_cpu(dst->type)->from_float(work.summary, out, dst->ne[0]);
        }
    }
}

}

const ggml_cpu_attn_kernel ggml_cpu_attn_summarize = { attn_work_size<summarize_work>, summarize };
