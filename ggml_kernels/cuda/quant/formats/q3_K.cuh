#pragma once

#include "ggml-cuda/quant/slice.cuh"

// 256 third bits, 256 pairs of bits, a scale of 6 bits for each 16 weights, then d.
// The three bits stand for -4 to 3. At the top of a byte and with the top bit flipped, they are 32 times that.
struct quant_q3_K : quant_format<GGML_TYPE_Q3_K, block_q3_K, QK_K> {
    static constexpr int  group     = 16;
    static constexpr bool is_signed = true;

    quant_bytes<32> high, qs;
    quant_bytes<14> tail;
    quant_bytes<8>  scales;
    int             first; // sub-block

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        high.load<align>(block);
        high.flip(0xFFFFFFFF);
        qs.load<align>(block + 32 + 32*half);
        tail.load<align>(block + 96);
        first = 4*half;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            scales.words[i] = ((tail.word(4*i) >> first) & 0x0F0F0F0F) | (quant_move_bits(tail.word(8), first + 2*i, 4) & 0x30303030);
        }
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const {
        return (quant_move_bits(qs.word(4*w), 2*j, 5) & 0x60606060) | (quant_move_bits(high.word(4*w), first + j, 7) & 0x80808080);
    }
    __device__ __forceinline__ float scale(const int g) const { return scales.byte_times(g, tail.f16(12)*(1.0f/32)) - tail.f16(12); }
};
