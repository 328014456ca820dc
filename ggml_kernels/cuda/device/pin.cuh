#pragma once

#include "ggml-cuda/common.cuh"

// Keeps the compiler from moving the computation of x further down, such as past the dependent-launch wait.
template <typename T>
static __device__ __forceinline__ void ggml_cuda_pin([[maybe_unused]] T & x) {
#ifdef GGML_CUDA_USE_PDL
    if constexpr (std::is_same_v<T, float>) {
        asm volatile("" : "+f"(x));
    } else if constexpr (std::is_pointer_v<T>) {
        asm volatile("" : "+l"(x));
    } else {
        asm volatile("" : "+r"(x));
    }
#endif // GGML_CUDA_USE_PDL
}

// Keeps a value that comes from a special register in an ordinary one. The assembler would rather read it again in a loop, which is slow.
static __device__ __forceinline__ int ggml_cuda_keep(const int x) {
    return ggml_cuda_shfl(x, threadIdx.x % WARP_SIZE, WARP_SIZE);
}

// The same for an address in shared memory, which takes one to derive from Hopper on.
template <typename T>
static __device__ __forceinline__ T * ggml_cuda_keep_shared(T * p) {
#ifdef CP_ASYNC_AVAILABLE
    return (T *) __cvta_shared_to_generic((uint32_t) ggml_cuda_keep(__cvta_generic_to_shared(p)));
#else
    return p;
#endif // CP_ASYNC_AVAILABLE
}
