// pool: attention over the means of tiles, with each result repeated over its tile.

#include "kernel.h"

namespace {

struct pool_shape {
    int64_t n;       // n'
    int64_t rows;    // of a tile
    int64_t columns; // of a tile
    int64_t dk;      // d'
    int64_t dv;

    explicit pool_shape(const ggml_tensor * dst) :
        n      (attn_params(dst).n_rows),
        rows   (dst->src[GGML_ATTN_SRC_K]->ne[1]/n),
        columns(dst->src[GGML_ATTN_SRC_K]->ne[0]/attn_params(dst).n_channels),
        dk     (attn_params(dst).n_channels),
        dv     (dst->ne[0]/columns) {}
};

struct pool_work : pool_shape {
    float * row;
    float * query;
    float * weights;
    float * result;

    pool_work(const ggml_tensor * dst, attn_arena & arena) : pool_shape(dst) {
        row     = arena.take<float>(std::max(dk, dv)*columns);
        query   = arena.take<float>(dk);
        weights = arena.take<float>(n);
        result  = arena.take<float>(dv);
    }

    // the means of the i-th row of tiles
    void reduce(float * y, const attn_rows & x, int64_t i, int64_t height) const {
        std::fill_n(y, x.n/columns, 0.0f);
        for (int64_t r = i*height; r < (i + 1)*height; ++r) {
            const float * xr = x.get(r, row);
            for (int64_t c = 0; c < x.n; ++c) {
                y[c/columns] += xr[c];
            }
        }
        ggml_vec_scale_f32(x.n/columns, y, 1.0f/(height*columns));
    }
};

// The threads' arrays are followed by the reduced rows of all heads, each a key and then its value.
size_t pool_work_size(const ggml_tensor * dst, int n_threads) {
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];
    const pool_shape    s(dst);

    return attn_work_size<pool_work>(dst, n_threads) + (s.dk + s.dv)*s.n*k->ne[2]*k->ne[3]*sizeof(float);
}

void pool(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * q = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v = dst->src[GGML_ATTN_SRC_V];

    const auto w = attn_thread_work<pool_work>(params, dst);

    float * const reduced = (float *) ((char *) params->wdata + attn_work_size<pool_work>(dst, params->nth));
    const int64_t stride  = w.dk + w.dv;

    for (int64_t i = params->ith; i < w.n*k->ne[2]*k->ne[3]; i += params->nth) {
        const int64_t i2 = i/w.n % k->ne[2];
        const int64_t i3 = i/w.n / k->ne[2];

        w.reduce(reduced + i*stride,        attn_rows(k, i2, i3), i % w.n, w.rows);
        w.reduce(reduced + i*stride + w.dk, attn_rows(v, i2, i3), i % w.n, w.rows);
    }

    ggml_barrier(params->threadpool);

    const float   scale     = attn_params(dst).scale;
    const int64_t height    = std::min(w.rows, q->ne[1]);
    const int64_t n_queries = q->ne[1]/height;

    for (int64_t i = params->ith; i < n_queries*q->ne[2]*q->ne[3]; i += params->nth) {
        const int64_t i1 = i % n_queries;
        const int64_t i2 = i/n_queries % q->ne[2];
        const int64_t i3 = i/n_queries / q->ne[2];

        const float * head = reduced + (i3 % k->ne[3]*k->ne[2] + i2/(q->ne[2]/k->ne[2]))*w.n*stride;

        w.reduce(w.query, attn_rows(q, i2, i3), i1, height);

        for (int64_t j = 0; j < w.n; ++j) {
            w.weights[j] = scale*attn_dot(w.dk, w.query, head + j*stride);
        }
        attn_soft_max(w.n, w.weights);

        std::fill_n(w.result, w.dv, 0.0f);
        for (int64_t j = 0; j < w.n; ++j) {
            ggml_vec_mad_f32(w.dv, w.result, head + j*stride + w.dk, w.weights[j]);
        }

        for (int64_t r = i1*height; r < (i1 + 1)*height; ++r) {
            float * out = attn_result(dst, i2, r, i3);
            for (int64_t c = 0; c < w.dv; ++c) {
                std::fill_n(out + c*w.columns, w.columns, w.result[c]);
            }
        }
    }
}

}

const ggml_cpu_attn_kernel ggml_cpu_attn_pool = { pool_work_size, pool };
