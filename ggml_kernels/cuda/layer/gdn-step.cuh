#pragma once

#include "ggml-cuda/plan/plan.cuh"

GGML_CUDA_PASS(ggml_cuda_gdn_step_pass);
GGML_CUDA_PASS(ggml_cuda_ssm_scan_guard_pass);
