#pragma once

#include "ggml-cpu-impl.h"

#ifdef __cplusplus
extern "C" {
#endif

// for GGML_OP_ATTN_SUMMARIZE and GGML_OP_ATTN_TRANSFORM
size_t ggml_cpu_attn_work_size  (const struct ggml_tensor * dst, int n_threads);
void   ggml_compute_forward_attn(const struct ggml_compute_params * params, struct ggml_tensor * dst);

#ifdef __cplusplus
}
#endif
