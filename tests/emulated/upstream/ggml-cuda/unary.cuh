#pragma once

#include "common.cuh"

inline float ggml_cuda_op_silu_single(float x) { return 0.5f*x*(1.0f + tanhf(0.5f*x)); }
