#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d, then 32 nibbles that stand for -8 to 7. A nibble is moved to the top of its byte.
struct quant_q4_0 : quant_small_blocks<GGML_TYPE_Q4_0, block_q4_0, QK4_0> {
    static constexpr int zero = 128;

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const {
        return (bytes.word(at(j) + 2 + 4*(w % 4)) << (w < 4 ? 4 : 0)) & 0xF0F0F0F0;
    }
    __device__ __forceinline__ float scale(const int g) const { return bytes.f16(at(g)) * (1.0f/16); }
};
