#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d, then 64 pairs of bits that stand for -1 to 2. A pair is moved to the top of its byte.
struct quant_q2_0 : quant_small_blocks<GGML_TYPE_Q2_0, block_q2_0, QK2_0> {
    static constexpr int zero = 64;

    static constexpr __host__ __device__ int order(const int w, const int b) { return 16*(w/4) + 4*b + w % 4; }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const {
        return (bytes.word(at(j) + 2 + 8*(j % 2) + 4*(w/4)) << (6 - 2*(w % 4))) & 0xC0C0C0C0;
    }
    __device__ __forceinline__ float scale(const int g) const { return bytes.f16(at(g)) * (1.0f/64); }
};
