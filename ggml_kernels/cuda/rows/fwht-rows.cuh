#pragma once

#include "ggml-cuda/plan/plan.cuh"

bool ggml_cuda_fwht_rows_enabled();

// Whether signs is an F32 vector that a MUL repeats along the contiguous F32 tensor x, in whole transforms of width n.
bool ggml_cuda_fwht_are_signs(const ggml_tensor * x, const ggml_tensor * signs, int64_t n);

GGML_CUDA_PASS(ggml_cuda_fwht_rows_pass);
