#pragma once

#include "common.cuh"

constexpr int MMVQ_MAX_BATCH_SIZE = 8;

inline bool ggml_cuda_should_use_mmvq(ggml_type, int, int64_t columns) { return columns <= MMVQ_MAX_BATCH_SIZE; }
