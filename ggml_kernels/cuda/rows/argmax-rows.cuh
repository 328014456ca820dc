#pragma once

#include "ggml-cuda/common.cuh"

// Returns false if GGML_CUDA_ARGMAX_LEGACY asks for the kernels in argmax.cu.
bool ggml_cuda_argmax_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
