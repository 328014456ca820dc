#pragma once

#include "ggml-cuda/plan/plan.cuh"

GGML_CUDA_PASS(ggml_cuda_fwht_rows_pass);
