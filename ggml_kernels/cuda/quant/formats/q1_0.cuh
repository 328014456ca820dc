#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d, then 128 bits that stand for -1 or 1. A bit is moved to the top of its byte.
struct quant_q1_0 : quant_small_blocks<GGML_TYPE_Q1_0, block_q1_0, QK1_0> {
    static constexpr int zero = 64;

    static constexpr __host__ __device__ int order(const int w, const int b) { return 8*b + w; }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return (bytes.word(2 + 4*j) << (7 - w)) & 0x80808080; }
    __device__ __forceinline__ float    scale(const int /*g*/)          const { return bytes.f16(0) * (1.0f/64); }
};
