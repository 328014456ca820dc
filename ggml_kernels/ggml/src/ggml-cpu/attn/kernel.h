#pragma once

// What the CPU kernels of transformed attention share.

#include "ggml-attn-ladder.h"
#include "ggml-attn.h"
#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"
#include "ops.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

struct ggml_cpu_attn_kernel {
    size_t (*work_size)(const ggml_tensor * dst, int n_threads);
    void   (*compute)  (const ggml_compute_params * params, ggml_tensor * dst);
};

#define GGML_ATTN_DECLARE(name, ...) extern const ggml_cpu_attn_kernel ggml_cpu_attn_##name;
GGML_ATTN_LADDER(GGML_ATTN_DECLARE)

extern const ggml_cpu_attn_kernel ggml_cpu_attn_summarize;

inline ggml_attn_params attn_params(const ggml_tensor * dst) {
    ggml_attn_params p;
    memcpy(&p, dst->op_params, sizeof(p));
    return p;
}

// Hands out parts of the work buffer. With no buffer it only adds up their sizes.
struct attn_arena {
    void * base = nullptr;
    size_t size = 0;

    template <typename T>
    T * take(int64_t n) {
        T * part = base ? (T *) ((char *) base + size) : nullptr;
        size += GGML_PAD(n*sizeof(T), CACHE_LINE_SIZE);
        return part;
    }
};

// Work is one thread's arrays, which its constructor takes from an arena.
template <typename Work>
size_t attn_work_size(const ggml_tensor * dst, int n_threads) {
    attn_arena arena;
    Work(dst, arena);
    return arena.size*n_threads;
}

template <typename Work>
Work attn_thread_work(const ggml_compute_params * params, const ggml_tensor * dst) {
    attn_arena arena = { params->wdata, attn_work_size<Work>(dst, params->ith) };
    return Work(dst, arena);
}

// The rows of one head of a tensor, or n of their values from `first` on, read as F32.
struct attn_rows {
    const char *    data;
    size_t          stride;
    int64_t         n;
    ggml_to_float_t to_float;

    attn_rows(const ggml_tensor * t, int64_t i2, int64_t i3) : attn_rows(t, i2, i3, 0, t->ne[0]) {}

    attn_rows(const ggml_tensor * t, int64_t i2, int64_t i3, int64_t first, int64_t n) :
        data(start(t, i2, i3) + ggml_row_size(t->type, first)),
        stride(t->nb[1]),
        n(n),
        to_float(t->type == GGML_TYPE_F32 ? nullptr :
                 t->type == GGML_TYPE_F16 ? (ggml_to_float_t) ggml_cpu_fp16_to_fp32 : ggml_get_type_traits(t->type)->to_float) {}

    static const char * start(const ggml_tensor * t, int64_t i2, int64_t i3) {
        return (const char *) t->data + i2*t->nb[2] + i3 % t->ne[3]*t->nb[3];
    }

    // buf has room for n values; the result may lie there
    const float * get(int64_t i, float * buf) const {
        if (!to_float) {
            return (const float *) (data + i*stride);
        }
        to_float(data + i*stride, buf, n);
        return buf;
    }
};

// the length of a list of indices without its padding
inline int64_t attn_list_size(const int32_t * list, int64_t n) {
    return std::partition_point(list, list + n, [](int32_t i) { return i >= 0; }) - list;
}

inline float * attn_result(const ggml_tensor * dst, int64_t head, int64_t query, int64_t i3) {
    return (float *) ((char *) dst->data + head*dst->nb[1] + query*dst->nb[2] + i3*dst->nb[3]);
}

inline float attn_dot(int64_t n, const float * x, const float * y) {
    float sum;
    ggml_vec_dot_f32(n, &sum, 0, x, 0, y, 0, 1);
    return sum;
}

// y = exp(x - max x); returns the maximum and the sum of y
inline std::pair<float, float> attn_exp(int64_t n, float * y, const float * x) {
    float max;
    ggml_vec_max_f32(n, &max, x);
    return { max, ggml_vec_soft_max_f32(n, y, x, max) };
}

inline void attn_soft_max(int64_t n, float * x) {
    ggml_vec_scale_f32(n, x, 1.0f/attn_exp(n, x, x).second);
}
