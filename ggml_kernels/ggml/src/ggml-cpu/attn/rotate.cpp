// rotate: attention to all rows, with logits from Q and K that are rotated and rounded to 8 bits.

#include "kernel.h"

namespace {

constexpr int64_t TILE = GGML_ATTN_ROTATE_TILE;

void round_to_f16(int64_t n, float * y, const float * x) {
    for (int64_t c = 0; c < n; ++c) {
        y[c] = GGML_CPU_FP16_TO_FP32(GGML_CPU_FP32_TO_FP16(x[c]));
    }
}

// Replaces a row by its codes, and returns its step.
float round_rotated(int64_t d, float * x) {
    for (int64_t c = 0; c < d; ++c) {
        x[c] = GGML_ATTN_ROTATE_FLIPS(c) ? -x[c] : x[c];
    }
    for (int64_t half = 1; half < d; half *= 2) {
        for (int64_t first = 0; first < d; first += 2*half) {
            for (int64_t c = first; c < first + half; ++c) {
                const float other = x[c + half];

                x[c + half] = x[c] - other;
                x[c]       += other;
            }
        }
    }

    float largest = GGML_ATTN_ROTATE_LEAST;
    for (int64_t c = 0; c < d; ++c) {
        largest = std::max(largest, fabsf(x[c]));
    }
    for (int64_t c = 0; c < d; ++c) {
        x[c] = nearbyintf(x[c]*(127.0f/largest));
    }
    return largest/(127.0f*sqrtf(d));
}

struct rotate_shape {
    int64_t n; // the columns of the mask
    int64_t d;
    int64_t dv;

    explicit rotate_shape(const ggml_tensor * dst) :
        n (dst->src[GGML_ATTN_SRC_ROWS] ? dst->src[GGML_ATTN_SRC_ROWS]->ne[0] : dst->src[GGML_ATTN_SRC_K]->ne[1]),
        d (dst->src[GGML_ATTN_SRC_K]->ne[0]),
        dv(dst->ne[0]) {}
};

// The rows of one KV head by column, which all threads share. Those that no query sees are never read.
struct rotate_head : rotate_shape {
    bool *  seen;
    float * keys;
    float * codes;
    float * steps;
    float * values;

    rotate_head(const ggml_tensor * dst, attn_arena & arena) : rotate_shape(dst) {
        seen   = arena.take<bool>(n);
        keys   = arena.take<float>(n*d);
        codes  = arena.take<float>(n*d);
        steps  = arena.take<float>(n);
        values = arena.take<float>(n*dv);
    }
};

struct rotate_work : rotate_shape {
    float * row;
    float * centre;
    float * queries;
    float * weights;

    rotate_work(const ggml_tensor * dst, attn_arena & arena) : rotate_shape(dst) {
        row     = arena.take<float>(std::max(d, dv));
        centre  = arena.take<float>(d);
        queries = arena.take<float>(TILE*d);
        weights = arena.take<float>(n);
    }
};

struct rotate_slice {
    const ggml_compute_params * params;
    const ggml_tensor *         dst;
    const int64_t               i3;
    const rotate_head &         head;
    const rotate_work &         w;

    float bias(int64_t token, int64_t column) const {
        const ggml_tensor * mask = dst->src[GGML_ATTN_SRC_MASK];
        return mask ? GGML_CPU_FP16_TO_FP32(((const ggml_fp16_t *) (attn_rows::start(mask, 0, i3) + token*mask->nb[1]))[column]) : 0.0f;
    }

    void find_seen() const {
        for (int64_t j = params->ith; j < w.n; j += params->nth) {
            head.seen[j] = false;
            for (int64_t token = dst->ne[2] - 1; token >= 0 && !head.seen[j]; --token) {
                head.seen[j] = bias(token, j) != -INFINITY;
            }
        }
        ggml_barrier(params->threadpool);
    }

    void round_keys(int64_t i2) const {
        const ggml_tensor * list = dst->src[GGML_ATTN_SRC_ROWS];
        const attn_rows     k(dst->src[GGML_ATTN_SRC_K], i2, i3);
        const attn_rows     v(dst->src[GGML_ATTN_SRC_V], i2, i3);

        for (int64_t j = params->ith; j < w.n; j += params->nth) {
            if (head.seen[j]) {
                const int64_t row = list ? ((const int32_t *) list->data)[i3*w.n + j] : j;

                round_to_f16(w.d,  head.keys   + j*w.d,  k.get(row, w.row));
                round_to_f16(w.dv, head.values + j*w.dv, v.get(row, w.row));
            }
        }
        ggml_barrier(params->threadpool);

        int count = 0;
        std::fill_n(w.centre, w.d, 0.0f);
        for (int i = 0; i < GGML_ATTN_ROTATE_SAMPLES; ++i) {
            if (const int64_t j = GGML_ATTN_ROTATE_SAMPLE(i, w.n); head.seen[j]) {
                ggml_vec_acc_f32(w.d, w.centre, head.keys + j*w.d);
                ++count;
            }
        }
        ggml_vec_scale_f32(w.d, w.centre, 1.0f/std::max(count, 1));

        for (int64_t j = params->ith; j < w.n; j += params->nth) {
            head.steps[j] = 0.0f;
            if (head.seen[j]) {
                ggml_vec_sub_f32(w.d, head.codes + j*w.d, head.keys + j*w.d, w.centre);
                head.steps[j] = round_rotated(w.d, head.codes + j*w.d);
            }
        }
        ggml_barrier(params->threadpool);
    }

    // The logits are `factor` times the products with `keys`, and times their `steps` if there are any.
    void attend(float * out, int64_t token, const float * query, float factor, const float * keys, const float * steps) const {
        bool sees_any = false;
        for (int64_t j = 0; j < w.n; ++j) {
            w.weights[j] = bias(token, j);
            if (w.weights[j] != -INFINITY) {
                w.weights[j] += factor*(steps ? steps[j] : 1.0f)*attn_dot(w.d, query, keys + j*w.d);
                sees_any      = true;
            }
        }

        std::fill_n(out, w.dv, 0.0f);
        if (sees_any) {
            attn_soft_max(w.n, w.weights);
            for (int64_t j = 0; j < w.n; ++j) {
                if (head.seen[j] && w.weights[j] != 0.0f) {
                    ggml_vec_mad_f32(w.dv, out, head.values + j*w.dv, w.weights[j]);
                }
            }
        }
    }

    void attend_all(int64_t i2) const {
        const ggml_tensor * q = dst->src[GGML_ATTN_SRC_Q];

        const int64_t group  = q->ne[2]/dst->src[GGML_ATTN_SRC_K]->ne[2];
        const float   scale  = attn_params(dst).scale;
        const float   k_step = *std::max_element(head.steps, head.steps + w.n);

        for (int64_t first = params->ith*TILE; first < q->ne[1]*group; first += params->nth*TILE) {
            const int64_t count = std::min(TILE, q->ne[1]*group - first);

            const auto query = [&](int64_t i) { return attn_rows(q, i2*group + (first + i) % group, i3).get((first + i)/group, w.row); };

            float steps[TILE];
            for (int64_t i = 0; i < count; ++i) {
                std::copy_n(query(i), w.d, w.queries + i*w.d);
                steps[i] = round_rotated(w.d, w.queries + i*w.d);
            }
            const float q_step   = *std::max_element(steps, steps + count);
            const bool  is_exact = fabsf(scale)*sqrtf(w.d)*q_step*k_step > GGML_ATTN_ROTATE_BOUND;

            for (int64_t i = 0; i < count; ++i) {
                const int64_t token = (first + i)/group;
                float *       out   = attn_result(dst, i2*group + (first + i) % group, token, i3);

                if (is_exact) {
                    round_to_f16(w.d, w.row, query(i));
                    attend(out, token, w.row, scale, head.keys, nullptr);
                } else {
                    attend(out, token, w.queries + i*w.d, scale*steps[i], head.codes, head.steps);
                }
            }
        }
        ggml_barrier(params->threadpool);
    }
};

// The threads' arrays are followed by those of the head.
size_t rotate_work_size(const ggml_tensor * dst, int n_threads) {
    return attn_work_size<rotate_work>(dst, n_threads) + attn_work_size<rotate_head>(dst, 1);
}

void rotate(const ggml_compute_params * params, ggml_tensor * dst) {
    attn_arena arena = { params->wdata, attn_work_size<rotate_work>(dst, params->nth) };

    const rotate_head head(dst, arena);
    const auto        work = attn_thread_work<rotate_work>(params, dst);

    for (int64_t i3 = 0; i3 < dst->ne[3]; ++i3) {
        const rotate_slice slice = { params, dst, i3, head, work };

        slice.find_seen();
        for (int64_t i2 = 0; i2 < dst->src[GGML_ATTN_SRC_K]->ne[2]; ++i2) {
            slice.round_keys(i2);
            slice.attend_all(i2);
        }
    }
}

}

const ggml_cpu_attn_kernel ggml_cpu_attn_rotate = { rotate_work_size, rotate };
