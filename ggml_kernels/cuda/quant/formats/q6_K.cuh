#pragma once

#include "ggml-cuda/quant/slice.cuh"

// 256 nibbles, 256 pairs of top bits, a signed scale for each 16 weights, then d.
// The six bits stand for -32 to 31. At the top of a byte and with the top bit flipped, they are four times that.
struct quant_q6_K : quant_format<GGML_TYPE_Q6_K, block_q6_K, QK_K> {
    static constexpr int  group     = 16;
    static constexpr bool is_signed = true;

    quant_bytes<64> low;
    quant_bytes<32> high;
    quant_bytes<8>  scales;
    float           d;

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        low.load<align>(block + 64*half);
        high.load<align>(block + 128 + 32*half);
        high.flip(0xAAAAAAAA);
        scales.load<align>(block + 192 + 8*half);
        d = __half2float(__ushort_as_half(*(const uint16_t *) (block + 208))) * 0.25f;
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const {
        const uint32_t nibbles = low.word(32*(j % 2) + 4*w);
        return ((j < 2 ? nibbles << 2 : nibbles >> 2) & 0x3C3C3C3C) | ((high.word(4*w) << (6 - 2*j)) & 0xC0C0C0C0);
    }
    __device__ __forceinline__ float scale(const int g) const { return d * (int8_t) scales.byte(g); }
};
