#pragma once

#include "ggml-cuda/common.cuh"

// Returns false if GGML_CUDA_TRI_LEGACY asks for the kernels in tri.cu.
bool ggml_cuda_tri_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
