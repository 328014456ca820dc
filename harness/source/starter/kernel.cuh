#pragma once

#include "ggml-cuda/common.cuh"

// Returns false for what it does not cover, and if $toggle asks for upstream's kernels.
bool ggml_cuda_$symbol(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
