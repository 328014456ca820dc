#pragma once

#include "ggml-cuda/common.cuh"

// Returns false if GGML_CUDA_TOP_K_LEGACY asks for the kernels in top-k.cu.
bool ggml_cuda_top_k_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
