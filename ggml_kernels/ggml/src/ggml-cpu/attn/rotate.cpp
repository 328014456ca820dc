// rotate: attention to all rows, with logits from Q and K that are rotated and rounded to 8 bits.

#include "kernel.h"
#include "simd-gemm.h"

namespace {

constexpr int64_t TILE = GGML_ATTN_ROTATE_TILE;
constexpr int64_t RUN  = GGML_ATTN_ROTATE_RUN;

constexpr float LOG2_E = 1.44269504f;

void round_to_f16(int64_t n, float * y, const float * x) {
    for (int64_t c = 0; c < n; ++c) {
        y[c] = GGML_CPU_FP16_TO_FP32(GGML_CPU_FP32_TO_FP16(x[c]));
    }
}

// Transforms a row in F16, without the factor 1/sqrt(d). Returns its largest magnitude, or infinity if it is not finite.
float rotate_row(int64_t d, float * x) {
    round_to_f16(d, x, x);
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

    float largest = std::isfinite(x[0]) ? GGML_ATTN_ROTATE_LEAST : INFINITY;
    for (int64_t c = 0; c < d; ++c) {
        largest = std::max(largest, fabsf(x[c]));
    }
    return largest;
}

// Replaces a transformed row by its codes, and returns their step.
float round_row(int64_t d, float * x, float largest) {
    for (int64_t c = 0; c < d; ++c) {
        x[c] = nearbyintf(x[c]*(127.0f/largest));
    }
    return largest/(127.0f*sqrtf(d));
}

// 2^x at whole x, and linear in between.
float linear_exp2(float x) {
    const int32_t bits = 0x1p23f*(std::max(-127.0f, x) + 127.0f);

    float result;
    memcpy(&result, &bits, sizeof(result));
    return result;
}

struct rotate_shape {
    int64_t n; // the columns of the mask
    int64_t d;
    int64_t dv;
    int64_t panel; // the columns that one product takes

    explicit rotate_shape(const ggml_tensor * dst) :
        n (dst->src[GGML_ATTN_SRC_ROWS] ? dst->src[GGML_ATTN_SRC_ROWS]->ne[0] : dst->src[GGML_ATTN_SRC_K]->ne[1]),
        d (dst->src[GGML_ATTN_SRC_K]->ne[0]),
        dv(dst->ne[0]),
        panel(GGML_ATTN_ROTATE_ROWS(d)) {}

    int64_t padded() const { return GGML_PAD(n, panel); }
};

// The rows of one KV head by column, which all threads share. Zeros stand for those that no query sees.
struct rotate_head : rotate_shape {
    bool *  seen;
    float * keys;  // transposed within each panel
    float * codes; // likewise
    float * steps;
    float * values;
    bool *  finite; // whether a panel's values are

    rotate_head(const ggml_tensor * dst, attn_arena & arena) : rotate_shape(dst) {
        seen   = arena.take<bool>(padded());
        keys   = arena.take<float>(padded()*d);
        codes  = arena.take<float>(padded()*d);
        steps  = arena.take<float>(padded());
        values = arena.take<float>(padded()*dv);
        finite = arena.take<bool>(padded()/panel);
    }

    void transpose(float * panels, int64_t column, const float * row) const {
        for (int64_t c = 0; c < d; ++c) {
            panels[(column/panel*d + c)*panel + column % panel] = row[c];
        }
    }
};

// One tile of queries, and the state of its online softmax.
struct rotate_work : rotate_shape {
    float * row;
    float * keys; // of a panel
    float * centre;
    float * queries;
    float * factors; // of each query's products
    float * biases;  // by token
    float * weights;
    float * maxima;
    float * totals;
    float * sums;

    rotate_work(const ggml_tensor * dst, attn_arena & arena) : rotate_shape(dst) {
        row     = arena.take<float>(std::max(d, dv));
        keys    = arena.take<float>(panel*d);
        centre  = arena.take<float>(d);
        queries = arena.take<float>(TILE*d);
        factors = arena.take<float>(TILE);
        biases  = arena.take<float>(TILE*panel);
        weights = arena.take<float>(TILE*panel);
        maxima  = arena.take<float>(TILE);
        totals  = arena.take<float>(TILE);
        sums    = arena.take<float>(TILE*dv);
    }
};

bool shows_any(int64_t n, const float * biases) {
    return std::any_of(biases, biases + n, [](float bias) { return bias != -INFINITY; });
}

struct rotate_slice {
    const ggml_compute_params * params;
    const ggml_tensor *         dst;
    const int64_t               i3;
    const rotate_head &         head;
    const rotate_work &         w;

    // One token's mask for the panel that starts at `column`.
    void read_mask(float * biases, int64_t token, int64_t column) const {
        const int64_t count = std::min(w.panel, w.n - column);

        if (const ggml_tensor * mask = dst->src[GGML_ATTN_SRC_MASK]) {
            ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) (attn_rows::start(mask, 0, i3) + token*mask->nb[1]) + column, biases, count);
        } else {
            std::fill_n(biases, count, 0.0f);
        }
        std::fill(biases + count, biases + w.panel, -INFINITY);
    }

    void find_seen() const {
        for (int64_t column = params->ith*w.panel; column < w.n; column += params->nth*w.panel) {
            bool * seen = head.seen + column;

            std::fill_n(seen, w.panel, false);
            for (int64_t token = dst->ne[2] - 1; token >= 0 && std::count(seen, seen + w.panel, true) < w.panel; --token) {
                read_mask(w.biases, token, column);
                for (int64_t j = 0; j < w.panel; ++j) {
                    seen[j] |= w.biases[j] != -INFINITY;
                }
            }
        }
        ggml_barrier(params->threadpool);
    }

    void read_row(float * out, const attn_rows & rows, int64_t column) const {
        const ggml_tensor * list = dst->src[GGML_ATTN_SRC_ROWS];

        if (head.seen[column]) {
            round_to_f16(rows.n, out, rows.get(list ? ((const int32_t *) list->data)[i3*w.n + column] : column, w.row));
        } else {
            std::fill_n(out, rows.n, 0.0f);
        }
    }

    void round_keys(int64_t i2) const {
        const attn_rows k(dst->src[GGML_ATTN_SRC_K], i2, i3);
        const attn_rows v(dst->src[GGML_ATTN_SRC_V], i2, i3);

        int count = 0;
        std::fill_n(w.centre, w.d, 0.0f);
        for (int i = 0; i < GGML_ATTN_ROTATE_SAMPLES; ++i) {
            const int64_t j = GGML_ATTN_ROTATE_SAMPLE(i, w.n);

            read_row(w.keys, k, j);
            ggml_vec_acc_f32(w.d, w.centre, w.keys);
            count += head.seen[j];
        }
        ggml_vec_scale_f32(w.d, w.centre, 1.0f/std::max(count, 1));
        round_to_f16(w.d, w.centre, w.centre);

        const auto key   = [&](int64_t j) { return w.keys + j % w.panel*w.d; };
        const auto group = [&](int64_t j) { return j % w.panel/RUN*GGML_ATTN_ROTATE_GROUPS + j/2 % GGML_ATTN_ROTATE_GROUPS; };

        for (int64_t column = params->ith*w.panel; column < w.n; column += params->nth*w.panel) {
            float largest[GGML_ATTN_ROTATE_ROWS(0)/RUN*GGML_ATTN_ROTATE_GROUPS] = {};
            for (int64_t j = column; j < column + w.panel; ++j) {
                read_row(head.values + j*w.dv, v, j);
                read_row(key(j), k, j);
                head.transpose(head.keys, j, key(j));

                if (head.seen[j]) {
                    ggml_vec_sub_f32(w.d, key(j), key(j), w.centre);
                    largest[group(j)] = std::max(largest[group(j)], rotate_row(w.d, key(j)));
                }
            }
            for (int64_t j = column; j < column + w.panel; ++j) {
                head.steps[j] = head.seen[j] ? round_row(w.d, key(j), largest[group(j)]) : 0.0f;
                head.transpose(head.codes, j, key(j));
            }
            const float * values = head.values + column*w.dv;

            head.finite[column/w.panel] = std::all_of(values, values + w.panel*w.dv, [](float x) { return std::isfinite(x); });
        }
        ggml_barrier(params->threadpool);
    }

    // Replaces query i's products with a panel by its weights, and returns their sum. `steps` are the keys', if they are codes.
    float weigh(int64_t i, const float * biases, const float * steps) const {
        float * x = w.weights + i*w.panel;

        if (!shows_any(w.panel, biases)) {
            std::fill_n(x, w.panel, 0.0f);
            return 0.0f;
        }
        if (steps) {
            ggml_vec_mul_f32(w.panel, x, x, steps);
        }
        for (int64_t j = 0; j < w.panel; ++j) {
            x[j] = biases[j] == -INFINITY ? -INFINITY : LOG2_E*(x[j]*w.factors[i] + biases[j]);
        }

        // A whole maximum scales all linear weights alike.
        float max;
        ggml_vec_max_f32(w.panel, &max, x);
        max = steps ? ceilf(max) : max;
        if (max > w.maxima[i]) {
            const float shrink = exp2f(w.maxima[i] - max);

            ggml_vec_scale_f32(w.dv, w.sums + i*w.dv, shrink);
            w.totals[i] *= shrink;
            w.maxima[i]  = max;
        }
        std::transform(x, x + w.panel, x, [&, origin = w.maxima[i]](float logit) { return steps ? linear_exp2(logit - origin) : exp2f(logit - origin); });

        float sum;
        ggml_vec_sum_f32(w.panel, &sum, x);
        w.totals[i] += sum;
        return sum;
    }

    void add_values(int64_t first, int64_t count, int64_t column) const {
        const float * values  = head.values + column*w.dv;
        const float * weights = w.weights + first*w.panel;
        float *       sums    = w.sums + first*w.dv;

        if (head.finite[column/w.panel]) {
            simd_gemm(sums, weights, values, count, w.panel, w.dv);
            return;
        }
        // A weight of zero has to hide such a value.
        for (int64_t i = 0; i < count*w.panel; ++i) {
            if (weights[i] != 0.0f) {
                ggml_vec_mad_f32(w.dv, sums + i/w.panel*w.dv, values + i % w.panel*w.dv, weights[i]);
            }
        }
    }

    // The queries from `first` on, of which each token has `group`.
    void attend(int64_t first, int64_t count, int64_t group, bool is_exact) const {
        const int64_t first_token = first/group;
        const int64_t n_tokens    = (first + count - 1)/group - first_token + 1;
        const float   faint_share = GGML_ATTN_ROTATE_FAINT/(w.padded()/w.panel);

        std::fill_n(w.maxima, count, -INFINITY);
        std::fill_n(w.totals, count, 0.0f);
        std::fill_n(w.sums, count*w.dv, 0.0f);

        for (int64_t column = 0; column < w.n; column += w.panel) {
            for (int64_t t = 0; t < n_tokens; ++t) {
                read_mask(w.biases + t*w.panel, first_token + t, column);
            }
            if (!shows_any(n_tokens*w.panel, w.biases)) {
                continue;
            }

            std::fill_n(w.weights, count*w.panel, 0.0f);
            simd_gemm(w.weights, w.queries, (is_exact ? head.keys : head.codes) + column*w.d, count, w.d, w.panel);

            const bool may_skip = !is_exact && std::all_of(w.biases, w.biases + n_tokens*w.panel, [](float bias) { return bias == 0.0f; });
            for (int64_t start = 0; start < count; start += RUN) {
                const int64_t end = std::min(start + RUN, count);

                bool is_faint = may_skip;
                for (int64_t i = start; i < end; ++i) {
                    const float sum = weigh(i, w.biases + ((first + i)/group - first_token)*w.panel, is_exact ? nullptr : head.steps + column);

                    is_faint &= sum < faint_share*w.totals[i];
                }
                if (!is_faint) {
                    add_values(start, end - start, column);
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

            for (int64_t i = 0; i < count; ++i) {
                std::copy_n(query(i), w.d, w.queries + i*w.d);
                w.factors[i] = round_row(w.d, w.queries + i*w.d, rotate_row(w.d, w.queries + i*w.d));
            }
            const float q_step   = *std::max_element(w.factors, w.factors + count);
            const bool  is_exact = fabsf(scale)*sqrtf(w.d)*q_step*k_step > GGML_ATTN_ROTATE_BOUND;

            for (int64_t i = 0; i < count; ++i) {
                if (is_exact) {
                    round_to_f16(w.d, w.queries + i*w.d, query(i));
                }
                w.factors[i] = is_exact ? scale : scale*w.factors[i];
            }

            attend(first, count, group, is_exact);

            for (int64_t i = 0; i < count; ++i) {
                float * out = attn_result(dst, i2*group + (first + i) % group, (first + i)/group, i3);

                std::copy_n(w.sums + i*w.dv, w.dv, out);
                ggml_vec_scale_f32(w.dv, out, w.totals[i] == 0.0f ? 0.0f : 1.0f/w.totals[i]);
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
