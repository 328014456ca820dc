#pragma once

#include "ggml-cuda/quant/slice.cuh"

// d, then 32 signed bytes.
struct quant_q8_0 : quant_small_blocks<GGML_TYPE_Q8_0, block_q8_0, QK8_0> {
    static constexpr bool is_signed = true;

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return bytes.word(at(j) + 2 + 4*w); }
    __device__ __forceinline__ float    scale(const int g)              const { return bytes.f16(at(g)); }
};
