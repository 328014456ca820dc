#pragma once

#include "common.cuh"

// Whether a product has the hint of a Hadamard transform, and operands with no gaps.
inline bool ggml_cuda_op_mul_mat_use_fwht(const ggml_tensor * t) {
    return ggml_get_op_params_i32(t, 1) == GGML_HINT_SRC0_IS_HADAMARD && ggml_is_contiguous(t) && ggml_is_contiguous(t->src[1]);
}
