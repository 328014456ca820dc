#pragma once

#include "ggml-cuda/plan/plan.cuh"

GGML_CUDA_PASS(ggml_cuda_gemm_step_gated_pass);
GGML_CUDA_PASS(ggml_cuda_gemm_step_pass);
