#pragma once

#include "plan.cuh"

GGML_CUDA_PASS(ggml_cuda_sample_tail_pass);
