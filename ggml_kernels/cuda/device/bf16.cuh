#pragma once

#include "ggml-cuda/common.cuh"

// cvt.rn.bf16x2: two floats in one word, rounded to nearest even. The first is the low half.
static __device__ __forceinline__ uint32_t ggml_cuda_pack_bf16(const float low, const float high) {
#if defined(__CUDA_ARCH__) && defined(AMPERE_MMA_AVAILABLE)
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto round = [](const uint32_t bits) { return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFu : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; };
    return round(__float_as_int(low)) | round(__float_as_int(high)) << 16;
#endif // defined(__CUDA_ARCH__) && defined(AMPERE_MMA_AVAILABLE)
}
