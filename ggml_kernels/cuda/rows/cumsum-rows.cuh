#pragma once

#include "ggml-cuda/common.cuh"

// Returns false if GGML_CUDA_CUMSUM_LEGACY asks for the kernels in cumsum.cu.
bool ggml_cuda_cumsum_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
