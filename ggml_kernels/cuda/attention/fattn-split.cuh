#pragma once

#include "ggml-cuda/common.cuh"

// FLASH_ATTN_EXT of a decode step over a long cache. Returns false to decline.
bool ggml_cuda_fattn_split(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
