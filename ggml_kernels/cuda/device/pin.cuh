#pragma once

#include "ggml-cuda/common.cuh"

// Keeps the compiler from moving the computation of x further down, such as past the dependent-launch wait.
static __device__ __forceinline__ void ggml_cuda_pin([[maybe_unused]] int & x) {
#ifdef GGML_CUDA_USE_PDL
    asm volatile("" : "+r"(x));
#endif // GGML_CUDA_USE_PDL
}
