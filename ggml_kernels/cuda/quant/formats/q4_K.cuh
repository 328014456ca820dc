#pragma once

#include "ggml-cuda/quant/slice.cuh"

// The 16 bytes in front of a block of Q4_K or Q5_K: d, dmin, and a scale and a minimum of 6 bits for each sub-block.
struct quant_k_header {
    quant_bytes<16> bytes;
    quant_bytes<4>  scales, minimums;

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        bytes.load<align>(block);

        // The first four are the low bits of a byte. The last four are a nibble of the last word, under the top bits of the first four.
        const auto unpack = [&](const uint32_t own, const uint32_t nibbles) {
            return half ? (nibbles & 0x0F0F0F0F) | ((own >> 2) & 0x30303030) : own & 0x3F3F3F3F;
        };
        scales.words[0]   = unpack(bytes.word(4), bytes.word(12));
        minimums.words[0] = unpack(bytes.word(8), bytes.word(12) >> 4);
    }

    __device__ __forceinline__ float scale(const int g, const float unit) const { return scales.byte_times(g, unit*bytes.f16(0)); }
    __device__ __forceinline__ float minimum(const int g)                 const { return minimums.byte_times(g, -bytes.f16(2)); }
};

// The header, then 256 nibbles. Two sub-blocks share 32 bytes, and a nibble stays where it is in its byte.
struct quant_q4_K : quant_format<GGML_TYPE_Q4_K, block_q4_K, QK_K> {
    static constexpr bool has_minimum = true;

    static constexpr __host__ __device__ int middle(const int g) { return g % 2 ? 128 : 8; }

    quant_k_header  header;
    quant_bytes<64> qs;

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        header.load<align>(block, half);
        qs.load<align>(block + 16 + 64*half);
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return qs.word(32*(j/2) + 4*w) & (0x0F0F0F0Fu << 4*(j % 2)); }
    __device__ __forceinline__ float    scale(const int g)              const { return header.scale(g, g % 2 ? 1.0f/16 : 1.0f); }
    __device__ __forceinline__ float    minimum(const int g)            const { return header.minimum(g); }
};
