#pragma once

#include "ggml-cuda/plan/plan.cuh"

// FLASH_ATTN_EXT for many queries, on Hopper.
GGML_CUDA_PASS(ggml_cuda_fattn_prompt_pass);
