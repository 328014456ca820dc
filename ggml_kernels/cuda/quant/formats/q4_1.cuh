#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d and m, then 32 nibbles.
struct quant_q4_1 : quant_small_blocks<GGML_TYPE_Q4_1, block_q4_1, QK4_1> {
    static constexpr bool has_minimum = true;

    static constexpr __host__ __device__ int middle(const int /*g*/) { return 8; }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return nibbles(at(j) + 4, w); }
    __device__ __forceinline__ float    scale(const int g)              const { return bytes.f16(at(g)); }
    __device__ __forceinline__ float    minimum(const int g)            const { return bytes.f16(at(g) + 2); }
};
