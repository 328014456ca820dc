#pragma once

// setmaxnreg: a whole warpgroup gives registers back to its block, or waits until it can have more. Each thread then has so many.

#include "ggml-cuda/device/sm90.cuh"

#ifdef SM90_AVAILABLE

template <int n>
static __device__ __forceinline__ void ggml_cuda_shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(n));
}

template <int n>
static __device__ __forceinline__ void ggml_cuda_grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(n));
}

#endif // SM90_AVAILABLE
