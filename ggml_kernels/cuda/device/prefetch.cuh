#pragma once

#include "ggml-cuda/common.cuh"

// cp.async.bulk.prefetch: asks L2 for multiples of 16 bytes, with Hopper's copy engine. Elsewhere it does nothing.
static __device__ __forceinline__ void ggml_cuda_prefetch_bulk([[maybe_unused]] const char * src, [[maybe_unused]] const int nbytes) {
#if defined(GGML_CUDA_USE_PDL) && CUDART_VERSION >= 12000 && __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && __CUDA_ARCH__ < GGML_CUDA_CC_BLACKWELL
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(src), "r"(nbytes));
#endif // defined(GGML_CUDA_USE_PDL) && CUDART_VERSION >= 12000 && __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER && __CUDA_ARCH__ < GGML_CUDA_CC_BLACKWELL
}

static __device__ __forceinline__ void ggml_cuda_prefetch_l1([[maybe_unused]] const void * p) {
#if defined(__CUDA_ARCH__) && !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
    asm volatile("prefetch.global.L1 [%0];" :: "l"(p));
#endif // defined(__CUDA_ARCH__) && !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
}
