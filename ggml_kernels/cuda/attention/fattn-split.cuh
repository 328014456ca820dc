#pragma once

#include "ggml-cuda/plan/plan.cuh"

// FLASH_ATTN_EXT of a decode step, in one launch.
GGML_CUDA_PASS(ggml_cuda_fattn_split_pass);
