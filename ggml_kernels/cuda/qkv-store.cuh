#pragma once

#include "plan.cuh"

GGML_CUDA_PASS(ggml_cuda_qkv_store_pass);
