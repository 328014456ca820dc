#pragma once

#include "common.cuh"

// With EMULATED_MMQ_FEW it has one type, from 4 columns on.
inline bool ggml_cuda_should_use_mmq_few(const ggml_tensor * weights, const ggml_tensor * y, const ggml_tensor *, int) {
    return getenv("EMULATED_MMQ_FEW") && weights->type == GGML_TYPE_Q4_K && y->ne[1] >= 4;
}
