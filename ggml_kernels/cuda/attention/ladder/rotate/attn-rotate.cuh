#pragma once

// rotate: all rows, with Q and K rotated and rounded to 8 bits. It needs Hopper.

#include "ggml-cuda/common.cuh"

bool attn_rotate_supported(const ggml_tensor * dst);
void attn_rotate_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
