#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d, 32 fifth bits, then 32 nibbles.
struct quant_q5_0 : quant_small_blocks<GGML_TYPE_Q5_0, block_q5_0, QK5_0> {
    static constexpr int zero = 16;

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return nibbles(at(j) + 6, w) | fifth_bits(at(j) + 2, w); }
    __device__ __forceinline__ float    scale(const int g)              const { return bytes.f16(at(g)); }
};
