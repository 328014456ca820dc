#pragma once

#include "ggml-cuda/quant/slice.cuh"

// A byte of scale and minimum for each 16 weights, 256 pairs of bits, then d and dmin. A pair stays where it is in its byte.
struct quant_q2_K : quant_format<GGML_TYPE_Q2_K, block_q2_K, QK_K> {
    static constexpr int  group       = 16;
    static constexpr bool has_minimum = true;

    static constexpr __host__ __device__ int middle(const int g) { return 3 << 2*(g/2) >> 1; }

    quant_bytes<8>  scales, minimums;
    quant_bytes<32> qs;
    quant_bytes<4>  dm;

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        scales.load<align>(block + 8*half);
        qs.load<align>(block + 16 + 32*half);
        dm.load<align>(block + 80);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            minimums.words[i] = (scales.words[i] >> 4) & 0x0F0F0F0F;
            scales.words[i]  &= 0x0F0F0F0F;
        }
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return qs.word(4*w) & (0x03030303u << 2*j); }
    __device__ __forceinline__ float    scale(const int g)              const { return scales.byte_times(g, dm.f16(0) * (1.0f/(1 << 2*(g/2)))); }
    __device__ __forceinline__ float    minimum(const int g)            const { return minimums.byte_times(g, -dm.f16(2)); }
};
