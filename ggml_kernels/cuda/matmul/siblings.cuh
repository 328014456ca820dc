#pragma once

#include "ggml-cuda/plan/plan.cuh"

GGML_CUDA_PASS(ggml_cuda_matvec_siblings_pass);
