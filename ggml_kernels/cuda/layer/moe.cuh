#pragma once

#include "ggml-cuda/matmul/experts.cuh"

GGML_CUDA_PASS(ggml_cuda_moe_pass);
