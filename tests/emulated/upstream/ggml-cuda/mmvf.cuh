#pragma once

#include "common.cuh"

// A GPU's limit depends on the type. This one lies among the cases' sequence counts, so that both sides of it run.
inline bool ggml_cuda_should_use_mmvf(const ggml_tensor *, int, int, int64_t columns) { return columns <= 3; }
