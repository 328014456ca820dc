#pragma once

#include "ggml-cuda/common.cuh"

// prmt: each of the low four nibbles picks one of eight bytes. Unlike with __byte_perm, a nibble of 8 or more gives that byte's sign in all bits.
static __device__ __forceinline__ uint32_t ggml_cuda_permute(const uint32_t low, const uint32_t high, const uint32_t nibbles) {
    uint32_t result = 0;
#if defined(__CUDA_ARCH__) && !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(nibbles));
#else
    for (int i = 0; i < 4; ++i) {
        const int8_t byte = ((uint64_t) high << 32 | low) >> 8*(nibbles >> 4*i & 7);
        result |= (uint32_t) (uint8_t) (nibbles >> 4*i & 8 ? byte >> 7 : byte) << 8*i;
    }
#endif // defined(__CUDA_ARCH__) && !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
    return result;
}
