#pragma once

#include "q4_K.cuh"

// As Q4_K, with 256 fifth bits after the header.
struct quant_q5_K : quant_format<GGML_TYPE_Q5_K, block_q5_K, QK_K> {
    static constexpr bool has_minimum = true;

    static constexpr __host__ __device__ int middle(const int /*g*/) { return 16; }

    quant_k_header  header;
    quant_bytes<32> high;
    quant_bytes<64> qs;
    int             first; // sub-block

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        header.load<align>(block, half);
        high.load<align>(block + 16);
        qs.load<align>(block + 48 + 64*half);
        first = 4*half;
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const {
        return ((qs.word(32*(j/2) + 4*w) >> 4*(j % 2)) & 0x0F0F0F0F) | (quant_move_bits(high.word(4*w), first + j, 4) & 0x10101010);
    }
    __device__ __forceinline__ float scale(const int g)   const { return header.scale(g, 1.0f); }
    __device__ __forceinline__ float minimum(const int g) const { return header.minimum(g); }
};
