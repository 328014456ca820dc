#pragma once

// What the ops of transformed attention share.

#include "attn-operands.cuh"
#include "ggml-attn.h"

struct attn_op {
    bool (*supported)(const ggml_tensor * dst);
    void (*compute)  (ggml_backend_cuda_context & ctx, ggml_tensor * dst);
};

static ggml_attn_params attn_params(const ggml_tensor * dst) {
    ggml_attn_params p;
    memcpy(&p, dst->op_params, sizeof(p));
    return p;
}

// Lists of indices that are padded with -1: one for each slice of q, or for each unit. With no data, they count up from 0.
struct attn_lists {
    const int32_t * data;
    int             size;
    bool            of_units;

    __device__ __forceinline__ int get(const attn_unit & unit, const int i) const {
        return i >= size ? -1 : data ? data[(int64_t) (of_units ? unit.index : unit.i3)*size + i] : i;
    }
};
