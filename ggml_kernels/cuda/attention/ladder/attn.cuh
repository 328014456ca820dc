#pragma once

#include "ggml-cuda/common.cuh"

// For GGML_OP_ATTN_SUMMARIZE and GGML_OP_ATTN_TRANSFORM.
bool ggml_cuda_attn_supported(int device, const ggml_tensor * dst);
void ggml_cuda_attn(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
