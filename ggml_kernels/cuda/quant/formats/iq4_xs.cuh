#pragma once

#include "iq4_nl.cuh"

// d, the top two bits of eight scales, their low nibbles, then 256 nibbles that index the table of IQ4_NL.
struct quant_iq4_xs : quant_format<GGML_TYPE_IQ4_XS, block_iq4_xs, QK_K> {
    using codebook = quant_iq4_nl::codebook;

    static constexpr int zero = codebook::zero;

    static constexpr __host__ __device__ int order(const int w, const int b) { return codebook::order(w, b); }

    quant_bytes<8>  header;
    quant_bytes<64> qs;
    uint32_t        high, low;

    template <int align>
    __device__ __forceinline__ void load(const char * block, const int half) {
        header.load<align>(block);
        qs.load<align>(block + 8 + 64*half);
        high = header.word(0) >> (16 + 8*half);
        low  = header.word(4) >> 16*half;
    }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return codebook::codes(qs.word(16*j + 4*(w/2)), w); }

    __device__ __forceinline__ float scale(const int g) const {
        return header.f16(0) * ((int) (((low >> 4*g) & 15) | ((high >> 2*g) & 3) << 4) - 32);
    }
};
